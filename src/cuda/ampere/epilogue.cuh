// From mma's sums to y. They are feature-major, so they cross shared memory, in the place of the ring, and come back as
// two adjacent features a thread (epilogue_rows.cuh).
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/ampere/shape.cuh"
#include "cuda/epilogue_rows.cuh"

namespace nullskip::cuda::ampere {

// One warp's sums in shared memory, a row a token.
template <class Shape, class Sum>
struct WarpRows {
  static constexpr int kPitch = (Shape::kWarpFeatures + 4) * 4;  // the padding spreads a warp's stores over all banks

  u32 memory;

  // Writes Count of the warp's tokens, from `first` on, to rows 0 to Count - 1.
  template <int Count>
  NULLSKIP_DEVICE void write(const typename Shape::template Sums<Sum>& sums, int first) const {
    const u32 mine = memory + lane_index() % 4 * 2 * kPitch + lane_index() / 4 * 4;
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        const int row = i / 4 * kPanelTokens + i % 2;
        const int feature = panel * kPanelRows + i / 2 % 2 * 8;
        ptx::store_word(mine + row * kPitch + feature * 4,
                        std::bit_cast<u32>(sums[panel][first / kPanelTokens + i / 4][i % 4]));
      }
    }
  }

  [[nodiscard]] NULLSKIP_DEVICE PairOf<Sum> read(int row, int feature) const {
    return std::bit_cast<PairOf<Sum>>(ptx::load_pair(memory + row * kPitch + feature * 4));
  }
};

inline constexpr int kBatchTokens = 16;  // whose residuals are in flight together

template <class Shape>
constexpr int kTileFinishBytes = Shape::kWarps* kBatchTokens* WarpRows<Shape, float>::kPitch;

// Each warp finishes its own part of a tile, with no barrier but its own. Only its first `features` exist.
template <class Shape, class Sum>
NULLSKIP_DEVICE void finish_tile(const Output& output, const typename Shape::template Sums<Sum>& sums, u32 memory,
                                 int tile_feature, int tile_token, int features = Shape::kWarpFeatures) {
  static_assert(Shape::kWarpFeatures == 2 * kWarpThreads);
  using Rows = WarpRows<Shape, Sum>;
  const Rows rows{memory + Shape::warp() * kBatchTokens * Rows::kPitch};
  const int mine = 2 * lane_index();
  const int out = static_cast<int>(output.y.cols);
  const PairFinisher finish(output, mine < features ? tile_feature + Shape::warp_feature() + mine : out);
  const int token = tile_token + Shape::warp_token();
  const int tokens = min(Shape::kWarpTokens, static_cast<int>(output.y.rows) - token);
#pragma unroll 1
  for (int first = 0; first < tokens; first += kBatchTokens) {
#pragma unroll
    for (int each = 0; each < Shape::kWarpTokens; each += kBatchTokens) {
      if (each == first) rows.template write<kBatchTokens>(sums, each);  // registers have no index at run time
    }
    __syncwarp();
    PairOf<Sum> pairs[kBatchTokens];
#pragma unroll
    for (int i = 0; i < kBatchTokens; ++i) pairs[i] = rows.read(i, mine);
    __syncwarp();
    finish({token + first, 1, token + tokens}, pairs);
  }
}

// For a CTA whose warps have each multiplied the whole tile over a share of the inputs, in rings of `ring_bytes`. The
// shares are added in the order of their warps.
template <class Shape, class Sum>
NULLSKIP_DEVICE void finish_shares(const Output& output, const typename Shape::template Sums<Sum>& sums, u32 memory,
                                   int ring_bytes, int tile_feature, int tile_token) {
  using Rows = WarpRows<Shape, Sum>;
  constexpr int kRowThreads = Shape::kFeatures / 2;
  constexpr int kBatch = std::clamp(Shape::kTokens * kRowThreads / 128, 1, 4);
  const int warps = static_cast<int>(blockDim.x / kWarpThreads);
  const int mine = thread_index() % kRowThreads * 2;
  Rows{memory + thread_index() / kWarpThreads * ring_bytes}.template write<Shape::kTokens>(sums, 0);
  const PairFinisher finish(output, tile_feature + mine);
  __syncthreads();
  TokenBatch tokens{tile_token + thread_index() / kRowThreads, warps * kWarpThreads / kRowThreads,
                    min(tile_token + Shape::kTokens, static_cast<int>(output.y.rows))};
#pragma unroll 1
  for (; tokens.has(0); tokens.first = tokens[kBatch]) {
    PairOf<Sum> pairs[kBatch] = {};
    for (int warp = 0; warp < warps; ++warp) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!tokens.has(i)) continue;
        const PairOf<Sum> share = Rows{memory + warp * ring_bytes}.read(tokens[i] - tile_token, mine);
        pairs[i] = {pairs[i].x + share.x, pairs[i].y + share.y};
      }
    }
    finish(tokens, pairs);
  }
}

}  // namespace nullskip::cuda::ampere
