// A tile's sums: how products join them, and how they become y.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "cpu/simd/simd.h"
#include "cpu/tiling.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

// Kernels without integer instructions multiply int8 in floats, which hold every integer up to 2^24. A product of codes
// is at most 2^14, so a sum of this many is exact. Such partial sums are added in int32.
inline constexpr std::int64_t kExactProducts = 1 << 10;

// A block's totals go on from a tile's float sums. With integer sums they start from zero, and are added at the end.
NULLSKIP_INLINE Floats begin_totals(const float* sums, bool integers) {
  return integers ? Floats{} : load_vector(sums);
}

NULLSKIP_INLINE void end_totals(float* sums, Floats totals, bool integers) {
  store_vector(sums,
               integers ? bits_as<Floats>(load_bits<Ints>(sums) + __builtin_convertvector(totals, Ints)) : totals);
}

// For totals that have started from zero.
NULLSKIP_INLINE void add_totals(float* sums, Floats totals, bool integers) {
  end_totals(sums, integers ? totals : load_vector(sums) + totals, integers);
}

// The distance between two tokens' sums, where they are [token][feature].
NULLSKIP_INLINE std::int64_t feature_pitch(const Tile& tile) { return round_up(tile.features.count, kFeatureMultiple); }

// The distance between two features' sums or two columns of x, where a vector's lanes are tokens.
NULLSKIP_INLINE std::int64_t token_pitch(const Tile& tile) { return round_up<std::int64_t>(tile.tokens.count, kLanes); }

// Both apply the whole epilogue, and write y. The sums are [token][feature], or else [feature][token].
void finish(const Problem& problem, const Tile& tile);
void finish_transposed(const Problem& problem, const Tile& tile);

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
