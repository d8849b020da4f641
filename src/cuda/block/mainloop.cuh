// How the block prefill kernel's consumers multiply steps.
//
// x is wgmma's operand A, and a cell is operand B. So a row of cells has sums of its own, whatever its height, and a
// cell that is not stored costs a branch and no product.
#pragma once

#include "cuda/block/step.cuh"
#include "cuda/byte_ring.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nullskip::cuda::block {

inline constexpr int kZeroBytes = kBandRows * kChunkBytes;

// Where a consumer warpgroup finds things.
struct StepPlaces {
  int group;
  int x_room;
  u32 zeros_below;  // kZeroBytes on either side of the ring, since the second half of an operand must follow the first
  u32 zeros_above;
  int parts;  // that it has of this tile
};

// Issues the wgmmas of one step, in the order of its cells. A row stores its strips in aligned runs of Run.
template <class Product, int Run, bool FeatureMajor>
class StepProducts {
  using T = typename Product::Value;
  static constexpr int kHalfBytes = Product::kHeight * kChunkBytes;  // of an operand
  static constexpr int kSliceStrips = kSliceBytes / sizeof(T) / kStripColumns;
  static constexpr int kSlices = ceil_div(Run, kSliceStrips);  // behind one branch

 public:
  NULLSKIP_DEVICE StepProducts(u32 x, u32 cells, const StepPlaces& places)
      : x_(FeatureMajor ? ptx::transposed_operand(x) : ptx::swizzled_operand(x)),
        cells_(operand(cells, kHalfBytes)),
        zeros_below_(places.zeros_below),
        zeros_above_(places.zeros_above) {}

  // Multiplies Strips of a row's strips, from `first` on, by Parts times 64 tokens.
  // Each branch has its own fence and commit: where ptxas has to add them, it makes every wgmma wait for the one
  // before.
  template <int Strips, int Parts>
  NULLSKIP_DEVICE void issue(SumOf<T>* sums, u32 stored, int first, bool add) {
    constexpr int kTogether = kSlices * kSliceStrips;
    constexpr int kSliceStride = FeatureMajor ? kStripColumns * kBoxRowBytes : kSliceBytes;
#pragma unroll
    for (int strip = first; strip < first + Strips; strip += kTogether) {
      const u32 strips = stored >> strip & ((1U << kTogether) - 1);
      if (strips == 0) continue;
      const u64 cells = next_cells(strips);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices * Parts; ++i) {
        const int slice = i / Parts;
        const int part = i % Parts;
        const u64 x = ptx::advance_operand(x_, part * kPartXBytes + (strip / kSliceStrips + slice) * kSliceStride);
        ptx::wgmma_dense<T, Product::kHeight, FeatureMajor>(
            sums + part * kPartSums, x, ptx::advance_operand(cells, slice * 2 * kHalfBytes), add || slice > 0);
      }
      ptx::wgmma_commit();
      add = true;
    }
  }

  // The same cells, for the tokens of a later part.
  [[nodiscard]] NULLSKIP_DEVICE StepProducts for_part(int part) const {
    StepProducts later = *this;
    later.x_ = ptx::advance_operand(x_, part * kPartXBytes);
    return later;
  }

 private:
  static NULLSKIP_DEVICE u64 operand(u32 first_half, u32 to_second_half) {
    return ptx::core_matrix_operand(first_half, to_second_half, 8 * kChunkBytes);
  }

  // A slice of codes is two strips. If the row stores just one of them, zeros stand in for the other.
  NULLSKIP_DEVICE u64 next_cells(u32 strips) {
    const u64 cells = cells_;
    if constexpr (Run >= kSliceStrips) {
      cells_ = ptx::advance_operand(cells, kSlices * 2 * kHalfBytes);
      return cells;
    } else {
      const u32 at = ptx::operand_address(cells);
      const u32 first = (strips & 1U) != 0 ? at : zeros_below_;
      const u32 second = (strips & 2U) != 0 ? at + (strips & 1U) * kHalfBytes : zeros_above_;
      cells_ = ptx::advance_operand(cells, static_cast<int>((strips + 1) / 2) * kHalfBytes);
      return operand(first, second - first);
    }
  }

  u64 x_;
  u64 cells_;
  u32 zeros_below_;
  u32 zeros_above_;
};

// Adds a row's products to its float32 sums: with group scales 64 inputs at a time, each token's times its scale, and
// otherwise a step at a time.
template <class Product, int Parts, class Products>
NULLSKIP_DEVICE void promote(float* sums, Products& products, u32 stored, u32 scales, int parts) {
  constexpr int kGroupStrips = Product::kGroupScaled ? kScaleGroup / kStripColumns : Product::kStepStrips;
#pragma unroll
  for (int group = 0; group < Product::kStepStrips / kGroupStrips; ++group) {
    if ((stored >> group * kGroupStrips & ((1U << kGroupStrips) - 1)) == 0) continue;
#pragma unroll
    for (int part = Parts - 1; part >= 0; --part) {
      if (part > 0 && part >= parts) continue;  // also keeps ptxas from overlapping two parts, which spills
      Products later = products.for_part(part);
      SumOf<typename Product::Value> raw[Product::kHeight / 2];
      ptx::clear(raw);
      // Only the last to go moves `products` on.
      (part > 0 ? later : products).template issue<kGroupStrips, 1>(raw, stored, group * kGroupStrips, false);
      const u32 mine = scales + 4 * (group * Product::kTokens + part * kPartSide);
      const float scale[] = {Product::kGroupScaled ? ptx::load_float(mine) : 1,
                             Product::kGroupScaled ? ptx::load_float(mine + 4 * 8) : 1};
      ptx::wgmma_wait<0>();
      ptx::pin(raw);
#pragma unroll
      for (int i = 0; i < Product::kHeight / 2; ++i) {
        float& sum = sums[part * kPartSums + i];
        sum = fmaf(static_cast<float>(raw[i]), scale[PartSum(i).half], sum);
      }
    }
  }
}

// Adds the ring's next tile to the sums. A warpgroup waits for each of its steps, and the other two fill that gap.
template <class Product, int Run, bool FeatureMajor>
NULLSKIP_DEVICE void multiply(typename Product::Sums& sums, ByteRing& ring, const StepPlaces& places) {
  constexpr int kRows = (Product::kByBands ? 1 : Product::kParts) * Product::kBandCellRows;
  constexpr int kRowParts = Product::kByBands ? Product::kParts : 1;
  // A branch takes 8 cycles if its condition is ready, and 30 if not. ptxas finds conditions ahead only for branches
  // that are not nested, so empty rows have one of their own only where it spares many.
  constexpr bool kTestsRows = Product::kPromoted || kRows * Product::kStepStrips / Run > 32;
  const u32 first_band = Product::kByBands ? places.group : 0;
  const u32 first_row = first_band * Product::kBandCellRows;
  const u32 first_token = Product::kByBands ? 0 : places.group * kPartSide;
  const auto noted = [&](u32 field) { return __shfl_sync(~0U, ptx::load_word(ring.note() + field), 0); };
  bool last = false;
#pragma unroll 1
  while (!last) {
    ring.wait_until_full();
    u32 strips[ceil_div(kRows, 4)];
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
      strips[row / 4] = noted(Note::kStrips + first_row / 4 * 4 + row) >> first_row % 4 * 8;
      if (!Product::kByBands && places.parts == 0) strips[row / 4] = 0;
    }
    const u32 marked = noted(Note::kData);
    const u32 data = marked & ~1U;
    last = marked != data;

    StepProducts<Product, Run, FeatureMajor> products(data + first_token * kBoxRowBytes,
                                                      noted(Note::kCells + 4 * first_band), places);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const u32 stored = strips[row / 4] >> row % 4 * 8 & 0xFFU;
      if (kTestsRows && stored == 0) continue;
      auto* const row_sums = sums + row * Product::kHeight / 2;
      if constexpr (Product::kPromoted) {
        const u32 token = first_token + threadIdx.x / kWarpThreads % kGroupWarps * 16 + lane_index() / 4;
        promote<Product, kRowParts>(row_sums, products, stored, data + places.x_room + 4 * token, places.parts);
      } else {
        products.template issue<Product::kStepStrips, kRowParts>(row_sums, stored, 0, true);
      }
    }
    if constexpr (!Product::kPromoted) {
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
    }
    ring.release();
    ring.advance();
  }
}

// Blocks that are at least as wide as their cells are high have a loop with fewer branches.
template <class Product, bool FeatureMajor>
NULLSKIP_DEVICE void multiply_cells(typename Product::Sums& sums, ByteRing& ring, const StepPlaces& places,
                                    const Cells& weight) {
  constexpr int kRun = Product::kHeight / kStripColumns;
  if (weight.block_width % kRun == 0) return multiply<Product, kRun, FeatureMajor>(sums, ring, places);
  multiply<Product, 1, FeatureMajor>(sums, ring, places);
}

}  // namespace nullskip::cuda::block
