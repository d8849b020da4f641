// How the Hopper 2:4 kernels load steps (step.cuh) into a ring, and multiply them.
//
// The weight is wgmma's sparse operand A, so the sums come out feature-major and the epilogue transposes them.
#pragma once

#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/semi/step.cuh"

namespace nullskip::cuda::semi {

// The producer's side: fills the ring's next slot. The map's boxes are `tile.width` tokens tall; with a width of zero,
// only the weights are loaded.
template <class Step, ptx::Reuse WeightReuse, class Ring>
NULLSKIP_DEVICE void load_step(Ring& ring, const CUtensorMap& x, const WeightTiles& weight, const Placement& tile,
                               int step) {
  const u32 full = ring.barriers().full();
  ring.open(tile.width * Step::kBoxes * kBoxRowBytes + Step::kWeightBytes);
#pragma unroll
  for (int box = 0; box < Step::kBoxes; ++box) {
    const int column = step * Step::kColumns + box * kBoxColumns;
    if (tile.width > 0) ptx::box_load(ring.data() + box * Step::kBoxBytes, x, tile.token, column, full);
  }
#pragma unroll
  for (int band = 0; band < Step::Tile::kBands; ++band) {
    ptx::bulk_load<WeightReuse>(ring.data() + Step::kXBytes + band * Step::kBandBytes,
                                weight.at<Step>(tile, band, step), Step::kBandBytes, full);
  }
  ring.advance();
}

// Where `multiply` finds x: the operand for one slice of a step.
template <class Step>
struct XInSlot {
  NULLSKIP_DEVICE u64 operator()(u32 slot, int /*step*/, int slice) const {
    return ptx::advance_operand(ptx::swizzled_operand(slot),
                                slice / 2 * Step::kBoxBytes + slice % 2 * kBoxRowBytes / 2);
  }
};

// What a thread holds of one band's weights in a step, and the wgmmas that take it. Their tiles start at `tiles`.
template <class Step>
class BandInSlot {
  using X = typename Step::Input;

 public:
  NULLSKIP_DEVICE void load(u32 tiles, const WeightTiles& /*weight*/) {
    const u32 mine = tiles + Step::kTileValueBytes + thread_index() % kGroupThreads * 4;
#pragma unroll
    for (int tile = 0; tile < Step::kTiles; ++tile) places_[tile] = ptx::load_word(mine + tile * Step::kTileBytes);
  }

  // A slice is half of a 16-bit tile, or a whole 8-bit one.
  template <int Width, class Sums>
  NULLSKIP_DEVICE void multiply(Sums& sums, u64 tiles, const u64 (&x)[2], bool add) const {
    constexpr bool kHalves = sizeof(X) == 2;
    const u64 second = ptx::advance_operand(tiles, kHalves ? Step::kTileValueBytes / 2 : Step::kTileBytes);
    ptx::wgmma_sparse<X, Width, 0>(sums, tiles, x[0], places_[0], add);
    ptx::wgmma_sparse<X, Width, kHalves ? 1 : 0>(sums, second, x[1], places_[Step::kTiles - 1], true);
  }

 private:
  u32 places_[Step::kTiles];
};

// The same for codes that are widened. That reads as many of shared memory's lines as 16-bit weights would.
template <class Step>
class BandInRegisters {
  using X = typename Step::Input;

 public:
  NULLSKIP_DEVICE void load(u32 tiles, const WeightTiles& weight) {
    const int thread = thread_index() % kGroupThreads;
    const u32 mine = tiles + thread / kWarpThreads * 512 + lane_index() / 4 * 16 + thread % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < Step::kTiles; ++tile) {
      // An 8-bit tile's words pair two strips of one row, but a 16-bit wgmma wants one strip of two rows.
      const auto rows = ptx::load_words<2>(tiles + tile * Step::kTileBytes + Step::kTileValueBytes + thread / 2 * 8);
      places_[tile] = __byte_perm(rows[0], rows[1], thread % 2 == 0 ? 0x5410 : 0x7632);
    }
    for_each_pair([&](u32& pair, int slice, int i) {
      pair = ptx::load_half_word(mine + slice / 2 * Step::kTileBytes + slice % 2 * 128 + i % 2 * 256 + i / 2 * 8);
    });
    if (weight.is_int8) {
      for_each_pair([](u32& pair, int, int) { pair = ptx::widen_code_pair<std::int8_t, X>(pair); });
    } else {
      for_each_pair([](u32& pair, int, int) { pair = ptx::widen_code_pair<Float8, X>(pair); });
    }
  }

  template <int Width, class Sums>
  NULLSKIP_DEVICE void multiply(Sums& sums, u64 /*tiles*/, const u64 (&x)[Step::kSlices], bool add) const {
#pragma unroll
    for (int tile = 0; tile < Step::kTiles; ++tile) {
      ptx::wgmma_sparse<X, Width, 0>(sums, pairs_[2 * tile], x[2 * tile], places_[tile], add || tile > 0);
      ptx::wgmma_sparse<X, Width, 1>(sums, pairs_[2 * tile + 1], x[2 * tile + 1], places_[tile], true);
    }
  }

 private:
  template <class Body>
  NULLSKIP_DEVICE void for_each_pair(Body body) {
#pragma unroll
    for (int i = 0; i < 4 * Step::kSlices; ++i) body(pairs_[i / 4][i % 4], i / 4, i % 4);
  }

  u32 places_[Step::kTiles];
  u32 pairs_[Step::kSlices][4];
};

// The consumers' side. One step's wgmmas stay in flight while the next step's are issued.
template <class Step, int Width, class Ring, class X>
class StepProducts {
  static constexpr int kBands = Step::Tile::kGroupBands;
  static constexpr bool kWidens = Step::kMode == Mode::widened;
  using Band = std::conditional_t<kWidens, BandInRegisters<Step>, BandInSlot<Step>>;
  using Sums = typename Step::Sums;

  // Where no registers are left for a second step's codes or places, the other warpgroup fills the gap.
  static constexpr bool kOverlaps = kWidens ? Step::Tile::kTokens <= 128 : Step::kTiles * kBands <= 2;

 public:
  NULLSKIP_DEVICE StepProducts(Ring& ring, const WeightTiles& weight, int group, X x)
      : ring_(ring), weight_(weight), my_tiles_(Step::kXBytes + group * kBands * Step::kBandBytes), x_(x) {}

  // `add` says that this step follows another since the last wait.
  NULLSKIP_DEVICE void issue(Sums& sums, int step, bool add) {
    u64 slices[Step::kSlices];
#pragma unroll
    for (int slice = 0; slice < Step::kSlices; ++slice) slices[slice] = x_(ring_.data(), step, slice);
    const u64 tiles = ptx::core_matrix_operand(ring_.data() + my_tiles_, 128, 256);
    Band bands[kBands];
    ring_.wait_until_full();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      bands[band].load(ring_.data() + my_tiles_ + band * Step::kBandBytes, weight_);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      bands[band].template multiply<Width>(sums[band], ptx::advance_operand(tiles, band * Step::kBandBytes), slices,
                                           add);
    }
    ptx::wgmma_commit();
    if constexpr (kOverlaps) {
      ptx::wgmma_wait<1>();
      if (add) Ring::release(running_);
      running_ = ring_.barriers();
    } else {
      ptx::wgmma_wait<0>();
      Ring::release(ring_.barriers());
    }
    ring_.advance();
  }

  NULLSKIP_DEVICE void wait(Sums& sums) const {
    if constexpr (kOverlaps) {
      ptx::wgmma_wait<0>();
      Ring::release(running_);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) ptx::pin(sums[band]);
  }

 private:
  Ring& ring_;
  const WeightTiles& weight_;
  u32 my_tiles_;
  X x_;
  SlotBarriers running_{};
};

// Promoted sums must start from zero. Integer ones need not, but the first wgmma only ignores its old sums, so ptxas
// would keep the last tile's alive beside their floats.
template <class Step>
NULLSKIP_DEVICE void begin_sums(typename Step::Sums& sums) {
  if constexpr (Step::kMode == Mode::promoted || std::is_integral_v<typename Step::Sum>) {
#pragma unroll
    for (auto& band : sums) ptx::clear(band);
  }
}

// Gives the first Width tokens of begun `sums` the product over the ring's next `steps` slots, of which there is at
// least one. It takes two steps a turn, since a wgmma in flight still reads its registers.
template <class Step, int Width, class Ring, class X = XInSlot<Step>>
NULLSKIP_DEVICE void multiply(typename Step::Sums& sums, Ring& ring, const WeightTiles& weight, int steps, int group,
                              X x = {}) {
  StepProducts<Step, Width, Ring, X> products(ring, weight, group, x);
  __builtin_assume(steps > 0);  // a path around the loop would make ptxas serialize the wgmmas
  if constexpr (Step::kMode == Mode::promoted) {
    static_assert(Step::Tile::kGroupBands == 1);
    typename Step::Sums narrow;
    ptx::clear(narrow[0]);
#pragma unroll 1
    for (int step = 0; step < steps; step += 2) {
      products.issue(narrow, step, false);
      if (step + 1 < steps) products.issue(narrow, step + 1, true);
      products.wait(narrow);
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) sums[0][i] += narrow[0][i];
    }
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; step += 2) {
      products.issue(sums, step, step > 0);
      if (step + 1 == steps) break;
      products.issue(sums, step + 1, true);
    }
    products.wait(sums);
  }
}

}  // namespace nullskip::cuda::semi
