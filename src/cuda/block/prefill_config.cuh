// How the block prefill kernel cuts a problem into tiles, and how long it then takes.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/block/step.cuh"
#include "cuda/cost.h"
#include "cuda/partial_sums.h"

namespace nullskip::cuda::block {

struct PrefillConfig {
  static constexpr int kMostSplits = 16;

  bool by_bands;
  TileShape shape;
  int multiprocessors;
  int bands;
  int tile_bands;
  int across;
  int token_tiles;
  int width;
  int words;       // of a row's mask
  int splits = 1;  // of the inputs

  PrefillConfig(const Problem& problem, Split split, int most_bands)
      : by_bands(split == Split::bands),
        shape(split, promotes(problem)),
        multiprocessors(device_info(problem.device().index).multiprocessors),
        bands(ceil_div(static_cast<int>(problem.out()), kBandRows)),
        tile_bands(std::min(most_bands, shape.bands)),
        across(ceil_div(bands, tile_bands)),
        token_tiles(ceil_div(static_cast<int>(problem.tokens()), shape.tokens)),
        width(round_up(ceil_div(static_cast<int>(problem.tokens()), token_tiles), kPartSide)),
        words(static_cast<int>(Geometry(problem.weight.format).mask_words())) {}

  [[nodiscard]] int tiles() const { return across * token_tiles * splits; }
  [[nodiscard]] int split_words() const { return ceil_div(words, splits); }

  // The most with which all tiles still fit in one wave.
  [[nodiscard]] int most_splits() const { return std::clamp(multiprocessors / (across * token_tiles), 1, kMostSplits); }

  // With as near to `count` as leaves no split empty.
  [[nodiscard]] PrefillConfig with_splits(int count) const {
    PrefillConfig split = *this;
    split.splits = ceil_div(words, ceil_div(words, std::clamp(count, 1, most_splits())));
    return split;
  }

  // Zeroing the counter takes a few microseconds, which only a long call wins back.
  [[nodiscard]] bool counts() const { return tiles() > 3 * multiprocessors; }
};

// Fitted, for blocks that lie at random. Where two are given, the second is for Split::bands.
struct PrefillCosts {
  double launch_us = 4.32;
  double step_us[2] = {0.0974, 0.186};
  double row_us = 0.0188;                // to find out whether a row of cells has any in a step
  double branch_us = 0.00868;            // the same for a run of strips in such a row
  double half_slices = 4.03;             // times that
  double group_scales[2] = {7.8, 9.01};  // times a warpgroup's own products
  double narrow_sums = 5;                // likewise
  double part_us = 0.293;
  double load_bytes_per_us[2] = {72.2e3, 71.1e3};
  double memory = 1.28;  // times the least time that memory needs
};

inline double prefill_us(const Problem& problem, const PrefillConfig& config) {
  constexpr PrefillCosts kCosts;
  constexpr double kCyclesPerUs = 1750;
  const int split = config.by_bands ? 1 : 0;
  const Geometry geometry(problem.weight.format);
  const auto real = [](auto count) { return static_cast<double>(count); };
  const double x_size = real(size_of(problem.x.dtype));
  const double in_bytes = real(problem.in()) * x_size * config.split_words() / config.words;  // of a split
  const double tokens = real(problem.tokens());
  const double height = geometry.cell_height();
  const double block_bytes = geometry.block().cols * x_size;  // of a row
  const double density = real(geometry.blocks()) / real(geometry.rows() * geometry.columns());
  const double features = config.tile_bands * kBandRows;
  const double token_parts = real(config.width) / kPartSide;

  // The steps in which any of so many block rows stores something.
  const auto steps_of = [&](double rows) {
    return in_bytes / kBoxRowBytes * (1 - std::pow(1 - density, rows * std::max(1.0, kBoxRowBytes / block_bytes)));
  };
  // On average, a tile reaches into so many block rows.
  const int block_rows = geometry.block().rows;
  const double steps = steps_of(1 + (features - std::gcd(config.tile_bands * kBandRows, block_rows)) / block_rows);
  const double cell_bytes = density * features * in_bytes;
  const double load_us =
      (steps * std::min(real(config.width), tokens) * kBoxRowBytes + cell_bytes) / kCosts.load_bytes_per_us[split];

  // Reading its operands from shared memory is what a wgmma takes its time for.
  const bool halves = block_bytes < kSliceBytes;
  const double wgmmas =
      cell_bytes / (height * kSliceBytes) * (halves ? 2 : 1) * (config.by_bands ? config.shape.parts : token_parts);
  const double multiply_us = wgmmas * (kPartSide + height) / 4 / kCyclesPerUs;

  const double rows = kBandRows / height * (config.by_bands ? 1 : config.shape.parts);
  const double visits = steps_of(1) * kBandRows / height * (config.by_bands ? 1 : config.tile_bands);
  const double runs = kBoxRowBytes / std::max(std::min(height * x_size, block_bytes), real(kSliceBytes));
  const double own_us = multiply_us / (config.by_bands ? config.tile_bands : token_parts);
  const double promoting = problem.group_scales.x.data != nullptr ? kCosts.group_scales[split]
                           : promotes(problem)                    ? kCosts.narrow_sums
                                                                  : 1;
  const double issue_us = steps * (kCosts.step_us[split] + rows * kCosts.row_us) +
                          visits * runs * kCosts.branch_us * (halves ? kCosts.half_slices : 1) + own_us * promoting;

  const double finish_us = (config.by_bands ? token_parts : config.tile_bands) * kCosts.part_us;
  const double tile_us = overlapped(load_us, overlapped(issue_us, multiply_us) + finish_us);
  const double waves = config.counts() ? 0.5 + real(config.tiles()) / config.multiprocessors
                                       : ceil_div(config.tiles(), config.multiprocessors);
  const double moved_bytes =
      real(problem.out()) * (density * in_bytes * config.splits + tokens * real(size_of(problem.output.y.dtype))) +
      tokens * in_bytes * config.splits;
  const double adding_us = config.splits > 1 ? PartialSums(problem, config.splits).estimated_us() : 0;
  return kCosts.launch_us + adding_us + overlapped(waves * tile_us, kCosts.memory * moved_bytes / kDramBytesPerUs);
}

}  // namespace nullskip::cuda::block
