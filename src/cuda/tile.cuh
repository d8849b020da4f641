// The block of y that a CTA computes, and how its sums lie in registers.
#pragma once

#include "cuda/ptx/common.cuh"

namespace nullskip::cuda {

// One wgmma covers a band of 64 features. Each of a CTA's Groups consumer warpgroups owns Bands adjacent bands.
inline constexpr int kBandFeatures = 64;

template <int Groups, int Bands, int Tokens>
struct Tile {
  static constexpr int kGroups = Groups;
  static constexpr int kGroupBands = Bands;
  static constexpr int kBands = Groups * Bands;
  static constexpr int kFeatures = kBands * kBandFeatures;
  static constexpr int kTokens = Tokens;
  static constexpr int kWarps = Groups * kGroupWarps;
  static constexpr int kThreads = Groups * kGroupThreads;

  // Within its band, a thread's sum i belongs to feature first_feature() + feature_offset(i), and to token
  // first_token() + token_offset(i).
  template <class Sum>
  using SumsOf = Sum[Bands][Tokens / 2];

  static NULLSKIP_DEVICE int first_feature() {
    return thread_index() % kGroupThreads / kWarpThreads * 16 + lane_index() / 4;
  }
  static NULLSKIP_DEVICE int first_token() { return lane_index() % 4 * 2; }
  static constexpr int feature_offset(int i) { return i / 2 % 2 * 8; }
  static constexpr int token_offset(int i) { return i / 4 * 8 + i % 2; }
};

}  // namespace nullskip::cuda
