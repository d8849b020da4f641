// The 2:4 side of the sm80 pipeline (ampere/pipeline.cuh): how a step lies in a slot, and how it is multiplied.
//
// A step is 128 bytes of each token, and so one of the weight's tiles across, or two for an 8-bit x. After x, a slot
// holds 16 rows of each tile together:
//   [panel][tile] of  values: [runs][2 groups of 8 rows][2 x 16 bytes of columns][8 rows][those bytes]
//                     places: a word for each lane
// A run is 32 columns in 16 bits, and 64 in 8. It is contiguous in the packed weight too, one warp copies it at once,
// and one ldmatrix makes it the sparse operand of mma.sp.
#pragma once

#include "cuda/ampere/plan.h"
#include "cuda/ampere/x_rows.cuh"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "formats/semi_layout.h"

namespace nullskip::cuda::semi::sm80 {

using ampere::kPanelRows;
using ampere::kRowBytes;
using ampere::kTokenPanelBytes;
using ampere::kVectorBytes;
using nullskip::semi::kTileColumns;
using nullskip::semi::kTileRows;

inline constexpr int kTilePanels = kTileRows / kPanelRows;
inline constexpr int kRunBytes = kWarpThreads * kVectorBytes;
inline constexpr int kPlacesBytes = kWarpThreads * 4;

// A panel's bytes in one tile, and the tiles across a step.
constexpr int part_bytes(int value_bytes) { return value_bytes * kRunBytes + kPlacesBytes; }
constexpr int step_tiles(int x_bytes) { return kRowBytes / x_bytes / kTileColumns; }

// A weight in Layout::cuda. A band is a row of tiles.
struct Weight {
  const std::byte* data;
  int bands;
  int band_bytes;
  int steps;

  explicit Weight(const Problem& problem)
      : data(static_cast<const std::byte*>(problem.weight.data)),
        bands(ceil_div(static_cast<int>(problem.out()), kTileRows)),
        band_bytes(static_cast<int>(nullskip::semi::Geometry(problem.weight.format).strips_end() / bands)),
        steps(ceil_div(static_cast<int>(problem.in() * size_of(problem.x.dtype)), kRowBytes)) {}
};

template <class W, class X, class Shape>
class Steps {
  using Operand = ampere::OperandOf<X>;
  static constexpr int kRuns = sizeof(W);
  static constexpr int kTiles = step_tiles(sizeof(X));
  static constexpr int kTileDepths = sizeof(Operand);  // how many mmas it takes to cross a tile
  static constexpr int kPartBytes = part_bytes(sizeof(W));
  static constexpr int kPanelBytes = kTiles * kPartBytes;
  static constexpr int kXBytes = Shape::kTokens * kRowBytes;
  static constexpr int kLoadedPanels = Shape::kFeatures / kPanelRows / Shape::kWarps;  // by each warp
  static_assert(kTilePanels % kLoadedPanels == 0);

  // A slice is one mma deep. Of many tokens it takes half, since two whole ones leave no registers for addresses.
  static constexpr int kHalves = Shape::kTokenPanels >= 4 ? 2 : 1;
  static constexpr int kSlicePanels = Shape::kTokenPanels / kHalves;

 public:
  static constexpr int kSlices = kTiles * kTileDepths * kHalves;
  static constexpr int kSlotBytes = kXBytes + Shape::kFeatures / kPanelRows * kPanelBytes;

  // Two of each, which take turns. Codes that must be widened wait here two to a register.
  struct Operands {
    u32 values[2][Shape::kPanels][4];
    u32 places[2][Shape::kPanels];
    u32 x[2][kSlicePanels][4];
  };

  // For the steps from `begin` to `end` of the tile at `feature` and `token`.
  NULLSKIP_DEVICE Steps(const ampere::XRows& x, const Weight& weight, int feature, int token, int begin, int end)
      : x_(x, token), step_(begin), end_(end) {
    const int panel = feature / kPanelRows + Shape::warp() * kLoadedPanels;
    // A band past the last reads the last again, since zeros are no valid places. The epilogue drops its sums.
    const std::byte* band = weight.data + std::int64_t{min(panel / kTilePanels, weight.bands - 1)} * weight.band_bytes;
    values_ = band + panel % kTilePanels * kRunBytes + lane_index() * kVectorBytes;
    places_ = band + kTilePanels * kRuns * kRunBytes + panel % kTilePanels * kPlacesBytes + lane_index() * kVectorBytes;
  }

  NULLSKIP_DEVICE void load(u32 slot) {
    constexpr int kPlacesLanes = kPlacesBytes / kVectorBytes;
    const bool wanted = step_ < end_;
    const int lane = lane_index();
    const u32 panels = slot + kXBytes + Shape::warp() * kLoadedPanels * kPanelBytes;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const u32 to = panels + tile * kPartBytes;
      const int from = (step_ * kTiles + tile) * kTilePanels * kPartBytes;
#pragma unroll
      for (int i = 0; i < kLoadedPanels * kRuns; ++i) {
        const int panel = i % kLoadedPanels;
        const int run = i / kLoadedPanels;
        ptx::copy_vector(to + panel * kPanelBytes + run * kRunBytes + lane * kVectorBytes,
                         values_ + from + (run * kTilePanels + panel) * kRunBytes, wanted);
      }
      if (lane < kLoadedPanels * kPlacesLanes) {
        ptx::copy_vector(
            to + lane / kPlacesLanes * kPanelBytes + kRuns * kRunBytes + lane % kPlacesLanes * kVectorBytes,
            places_ + from, wanted);
      }
    }
    x_.load(slot, step_ * kRowBytes + x_.vector() * kVectorBytes, wanted);
    ++step_;
  }

  static NULLSKIP_DEVICE void read(Operands& to, u32 slot, int slice) {
    const int depth = slice / kHalves;
    if (slice % kHalves == 0) {
      u32 part = slot + kXBytes + Shape::warp_feature() / kPanelRows * kPanelBytes + depth / kTileDepths * kPartBytes;
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel, part += kPanelBytes) {
        read_values(to.values[depth % 2][panel], part, depth % kTileDepths);
        to.places[depth % 2][panel] = read_places(part + kRuns * kRunBytes, depth % kTileDepths);
      }
    }
#pragma unroll
    for (int i = 0; i < kSlicePanels; ++i)
      read_x(to.x[slice % 2][i], slot + (slice % kHalves * kSlicePanels + i) * kTokenPanelBytes, depth);
  }

  template <class Sums>
  static NULLSKIP_DEVICE void multiply(Sums& sums, Operands& operands, int slice) {
    const int turn = slice / kHalves % 2;
    if (slice % kHalves == 0) {
#pragma unroll
      for (auto& values : operands.values[turn]) ampere::widen_pairs<W, Operand>(values);
    }
#pragma unroll
    for (int i = 0; i < kSlicePanels; ++i) {
      auto& x = operands.x[slice % 2][i];
      ampere::widen_pairs<X, Operand>(x);
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        ptx::mma_sparse<Operand>(sums[panel][slice % kHalves * kSlicePanels + i], operands.values[turn][panel], x,
                                 operands.places[turn][panel]);
      }
    }
  }

 private:
  // ldmatrix would give a lane two groups of codes, where a 16-bit mma wants one group in each lane.
  static NULLSKIP_DEVICE void read_values(u32 (&to)[4], u32 values, int half) {
    const int lane = lane_index();
    if constexpr (std::is_same_v<W, Operand>) {
      ptx::load_matrices(to, values + half * kRunBytes + lane / 8 % 2 * 256 + lane / 16 * 128 + lane % 8 * 16);
    } else {
      const u32 mine = values + half * 128 + lane / 4 * 16 + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = ptx::load_half_word(mine + i % 2 * 256 + i / 2 * 8);
    }
  }

  static NULLSKIP_DEVICE u32 read_places(u32 places, int half) {
    const int lane = lane_index();
    const u32 words = places + lane / 4 * 16 + half * 8;
    if constexpr (sizeof(Operand) == 1) {
      return ptx::load_word(places + lane * 4);
    } else if constexpr (sizeof(W) == 2) {
      return ptx::load_word(words + lane % 2 * 4);
    } else {
      // An 8-bit tile's words pair two strips of one row, but a 16-bit mma wants one strip of two rows.
      const auto rows = ptx::load_words<2>(words);
      return __byte_perm(rows[0], rows[1], lane % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  static NULLSKIP_DEVICE void read_x(u32 (&to)[4], u32 rows, int depth) {
    const int lane = lane_index();
    if constexpr (std::is_same_v<X, Operand>) {
      const u32 mine = ampere::x_offset(Shape::warp_token() + lane % 8, lane / 8);
      ptx::load_matrices(to, rows + (mine ^ 4 * depth * kVectorBytes));
    } else {
      const u32 mine = ampere::x_offset(Shape::warp_token() + lane / 4, 0) + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        to[i] = ptx::load_half_word(rows + (mine ^ (2 * depth + i / 2) * kVectorBytes) + i % 2 * 8);
    }
  }

  ampere::XLoader<Shape> x_;
  const std::byte* values_;  // this lane's vectors of the band's first tile
  const std::byte* places_;
  int step_;
  int end_;
};

template <class Shape>
ampere::Work work_of(const Problem& problem) {
  const int x_bytes = static_cast<int>(size_of(problem.x.dtype));
  const int weight_bytes = Shape::kFeatures / kPanelRows * step_tiles(x_bytes) *
                           part_bytes(static_cast<int>(size_of(problem.weight.format.dtype)));
  return {.features = Shape::kFeatures,
          .tokens = Shape::kTokens,
          .warp_features = Shape::kWarpFeatures,
          .warp_tokens = Shape::kWarpTokens,
          .most_resident = Shape::kResident,
          .slot_bytes = Shape::kTokens * kRowBytes + weight_bytes,
          .mma_columns = problem.x.dtype == DType::int8 ? 64 : 32,
          .steps = static_cast<double>(Weight(problem).steps),
          .weight_bytes = static_cast<double>(weight_bytes),
          .launch_us = 3};
}

}  // namespace nullskip::cuda::semi::sm80
