// A warp's step of a 2:4 weight: about 1.2 KB of one panel's tiles (formats/semi_layout.h). In a slot of shared memory
// it is two pieces of values, which are a 16-bit tile's halves or two 8-bit tiles, and then their places.
//
// mma.sp wants a lane to hold every fourth group of a row, but a wide load gives it four adjacent ones. The order of
// the groups does not matter to a sum, so the lanes keep what they load, and the places and x follow that: within a
// tile, a group's place is its index with the four bits reversed.
#pragma once

#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "formats/semi_layout.h"

namespace nullskip::cuda::semi {

using nullskip::semi::kGroupColumns;
using nullskip::semi::kTileColumns;
using ptx::kPanelRows;

inline constexpr int kBandPanels = nullskip::semi::kTileRows / kPanelRows;
inline constexpr int kPieceBytes = kWarpThreads * 16;
inline constexpr int kPanelPlacesBytes = kWarpThreads * 4;  // of a tile
inline constexpr int kPanelSlotBytes = 2 * (kPieceBytes + kPanelPlacesBytes);

NULLSKIP_DEVICE u32 place_of_group(u32 group) { return (group & ~15U) | __brev(group) >> 28; }

template <class W>
class PanelStep {
  static constexpr bool kCodes = sizeof(W) == 1;
  static constexpr int kTiles = kCodes ? 2 : 1;
  static constexpr int kStripWords = 2 * sizeof(W);
  static constexpr int kTileValueBytes = nullskip::semi::kTileStrips * 4 * kStripWords;
  static constexpr int kTileBytes = kTileValueBytes + kBandPanels * kPanelPlacesBytes;

 public:
  static constexpr int kColumns = kTiles * kTileColumns;
  static constexpr int kBandBytes = kTiles * kTileBytes;

  // Where the bytes that this lane copies begin in a band's step.
  static NULLSKIP_DEVICE int values_at(u32 panel) { return static_cast<int>(panel) * kPieceBytes + 16 * lane_index(); }
  static NULLSKIP_DEVICE int places_at(u32 panel) {
    return lane_index() / 8 % kTiles * kTileBytes + kTileValueBytes + static_cast<int>(panel) * kPanelPlacesBytes +
           lane_index() % 8 * 16;
  }

  static NULLSKIP_DEVICE void copy(u32 slot, const std::byte* values, const std::byte* places) {
    const u32 mine = 16 * lane_index();
    ptx::copy_vector(slot + swizzled(mine), values);
    ptx::copy_vector(slot + swizzled(kPieceBytes + mine), values + (kCodes ? kTileBytes : kTileValueBytes / 2));
    if (lane_index() < 8 * kTiles) ptx::copy_vector(slot + 2 * kPieceBytes + mine, places);
  }

  // Lane 4g + q takes one strip of rows g and g + 8: the one whose index is q with its two bits reversed.
  NULLSKIP_DEVICE explicit PanelStep(u32 slot) {
    const u32 half = lane_index() % 2;
    const u32 strip = lane_index() / 2 % 2;
    const u32 mine =
        swizzled(lane_index() / 4 * 16 + (kCodes ? half * 128 + strip * 8 : half * kPieceBytes + strip * 128));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      places_[tile] = ptx::load_word(slot + 2 * kPieceBytes + tile * kPanelPlacesBytes + 4 * lane_index());
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        strips_[tile][row] = ptx::load_words<kStripWords>(slot + mine + tile * kPieceBytes + row * kPieceBytes / 2);
      }
    }
  }

  // `x` is this lane's row for ldmatrix, in the step's first 32 columns.
  template <class X>
  NULLSKIP_DEVICE void multiply(float (&sums)[4], u32 x) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const u32 places = regrouped(places_[tile]);
      multiply_half<X, 0>(sums, tile, places, x + 2 * kTileColumns * tile);
      multiply_half<X, 1>(sums, tile, places, x + 2 * kTileColumns * tile + kTileColumns);
    }
  }

 private:
  // Puts the strips of a row in different banks.
  static NULLSKIP_DEVICE u32 swizzled(u32 byte) {
    return byte ^ (kCodes ? byte / 128 % 2 * 64 : byte / 128 % 2 * 32 + byte / kPieceBytes * 64);
  }

  // Four lanes hold the places of two rows. Each comes away with those of one group of every strip, by trading bytes
  // with its neighbour, and then nibbles with the other pair.
  static NULLSKIP_DEVICE u32 regrouped(u32 places) {
    const bool odd = lane_index() % 2 != 0;
    const bool upper = lane_index() / 2 % 2 != 0;
    const u32 selector = kCodes ? (odd ? 0x3175 : 0x6420) : (odd ? 0x3715 : 0x6240);
    const u32 bytes = ptx::permute(places, __shfl_xor_sync(~0U, places, 1), selector);
    const u32 others = __shfl_xor_sync(~0U, bytes, 2);
    const u32 kept = upper ? 0xF0F0F0F0U : 0x0F0F0F0FU;
    return (bytes & kept) | (__funnelshift_l(others, others, upper ? 28 : 4) & ~kept);
  }

  template <class X, int Which>
  NULLSKIP_DEVICE void multiply_half(float (&sums)[4], int tile, u32 places, u32 x) const {
    u32 inputs[4];
    ptx::load_matrices(inputs, x);
    u32 groups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& strip = strips_[tile][i % 2];
      if constexpr (kCodes) {
        groups[i] = ptx::widen_code_pair<W, X>(strip[i / 2], 2 * Which);
      } else {
        groups[i] = strip[i / 2 * 2 + Which];
      }
    }
    ptx::mma_sparse<X, Which>(sums, groups, inputs, places);
  }

  std::array<u32, kStripWords> strips_[kTiles][2];
  u32 places_[kTiles];
};

}  // namespace nullskip::cuda::semi
