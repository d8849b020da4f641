// The whole epilogue on a CPU, with the scales and output types of the 8-bit path.
#pragma once

#include <bit>
#include <cstdint>

#include "core/kernel.h"
#include "cpu/tiling.h"

namespace nullskip::cpu {

// If so, a tile's sums hold the bits of int32s.
inline bool has_integer_sums(const Problem& problem) {
  return problem.x.dtype == DType::int8 && problem.group_scales.x.data == nullptr;
}

// Kernels multiply int8 in floats, which hold every integer up to 2^24. A product of codes is at most 2^14, so a sum of
// this many is exact. Such partial sums are added in int32.
inline constexpr std::int64_t kExactProducts = 1 << 10;

inline float add_as_integers(float sum, float partial) {
  return std::bit_cast<float>(std::bit_cast<std::int32_t>(sum) + static_cast<std::int32_t>(partial));
}

// Writes one token of a tile to y, and overwrites its sums, which are padded to a multiple of 8. For y's group scales,
// the tile must start a group.
void finish(const Problem& problem, std::int64_t token, Range features, float* sums);

}  // namespace nullskip::cpu
