// What the kernels' estimates share. They were fitted on one core of an Ice Lake Xeon (gapped_row.h's on Zen 3), and
// need only rank the kernels and tell whether a second thread pays.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel.h"
#include "cpu/simd/level.h"
#include "cpu/tiling.h"

namespace nullskip::cpu::NULLSKIP_LEVEL {

// For a million multiply-adds, if a cycle does one vector of them.
inline constexpr double kMillionUs = (kLevel == Level::portable ? 480.0 : 340.0) / kLanes;

// A whole call, from the time of its products. Those of a decode kernel hide behind reading the weight.
inline double call_us(const Problem& problem, const TiledKernel& kernel, double products_us, bool stages_x = true) {
  constexpr double kCallUs = 0.1;
  constexpr double kBytesPerUs = 14e3;
  constexpr double kElementCycles = 8;  // to stage a vector of inputs, or to finish one of outputs
  const auto tokens = static_cast<double>(round_up(problem.tokens(), kernel.token_multiple));
  const std::int64_t staged = stages_x ? ceil_div(problem.out(), kernel.tile_features) * problem.in() : 0;
  const auto elements = static_cast<double>(staged + problem.out());
  const auto passes = static_cast<double>(ceil_div(problem.tokens(), kernel.tile_tokens));  // later ones hit a cache
  const double read_us = static_cast<double>(problem.weight.bytes) / kBytesPerUs * (passes + 1) / 2;
  return kCallUs + 1e-6 * kMillionUs * kElementCycles * tokens * elements + std::max(products_us, read_us) +
         std::min(products_us, read_us) / 4;
}

// How many vectors a token count takes, where lanes are tokens, and in how many tiles.
struct TokenVectors {
  TokenVectors(const Problem& problem, const TiledKernel& kernel)
      : vectors(static_cast<double>(ceil_div<std::int64_t>(problem.tokens(), kLanes))),
        tiles(static_cast<double>(ceil_div(problem.tokens(), kernel.tile_tokens))) {}

  // For a million values, each of which takes so many cycles for each tile and for each vector.
  [[nodiscard]] double us(double tile_cycles, double vector_cycles) const {
    return kMillionUs * kLanes * (tile_cycles * tiles + vector_cycles * vectors);
  }

  double vectors;
  double tiles;
};

// The cycles that widening adds to a vector of weights.
inline double widening_cycles(const Problem& problem) {
  const DType dtype = problem.weight.format.dtype;
  if (dtype == DType::float32) return 0;
  if (kLevel == Level::portable) return dtype == DType::float16 || dtype == DType::float8_e4m3fn ? 5 : 1;
  return dtype == DType::float8_e4m3fn ? 2.5 : 1;
}

// A whole call where lanes are outputs: each tile loads a vector of weights once, and each token then multiplies it.
inline double decode_us(const Problem& problem, const TiledKernel& kernel, double million_values, double token_cycles) {
  const double cycles = (1 + widening_cycles(problem)) * TokenVectors(problem, kernel).tiles +
                        token_cycles * static_cast<double>(problem.tokens());
  return call_us(problem, kernel, million_values * kMillionUs * cycles);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
