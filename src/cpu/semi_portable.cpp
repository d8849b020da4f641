// 2:4 products in plain C++, for CPUs without a kernel of their own.
//
// x is staged as [column][token] and the sums are [feature][token], so that the compiler can vectorize over tokens.
// Decode is the same code with tiles of one token.
#include "cpu/epilogue.h"
#include "cpu/semi.h"
#include "cpu/tiling.h"

namespace nullskip::cpu {
namespace {

using semi::kGroupColumns;
using semi::kPanelRows;
using semi::kStripColumns;
using semi::kStripSlots;

constexpr std::int64_t kBlockFloats = 4096;  // half of a small L1 cache
constexpr std::int64_t kTileFeatures = 512;
constexpr int kPrefillTokens = 32;

template <int kTokens>
void stage(const MatrixView& x, Range tokens, Range columns, float* staged) {
  std::fill_n(staged, round_up(columns.count, kColumnMultiple) * kTokens, 0.0F);
  for (std::int64_t token = 0; token < tokens.count; ++token) {
    for (std::int64_t column = 0; column < columns.count; ++column) {
      staged[column * kTokens + token] = load(x, tokens.first + token, columns.first + column);
    }
  }
}

template <int kTokens, bool kIntegerSums, class T>
void accumulate(Panel<T> panel, std::int64_t strips, const float* __restrict x, float* __restrict sums) {
  for (std::int64_t strip = 0; strip < strips; ++strip, x += kStripColumns * kTokens) {
    float values[kPanelStripValues];
    for (int i = 0; i < kPanelStripValues; ++i) values[i] = to_float(panel.values[strip * kPanelStripValues + i]);
    for (int row = 0; row < kPanelRows; ++row) {
      const unsigned places = panel.places[strip * kPanelRows + row];
      for (int token = 0; token < kTokens; ++token) {
        float sum = 0;
#pragma GCC unroll 8
        for (int slot = 0; slot < kStripSlots; ++slot) {
          const std::int64_t column = slot / 2 * kGroupColumns + (places >> (2 * slot) & 3U);
          sum += values[slot * kPanelRows + row] * x[column * kTokens + token];
        }
        float& total = sums[row * kTokens + token];
        total = kIntegerSums ? add_as_integers(total, sum) : total + sum;
      }
    }
  }
}

template <int kTokens, bool kIntegerSums, class T>
void add_block(const WeightView& weight, const Tile& tile, Range columns) {
  const Panels<T> panels(weight);
  for (std::int64_t row = 0; row < tile.features.count; row += kPanelRows) {
    accumulate<kTokens, kIntegerSums>(panels.at(tile.features.first + row, columns.first),
                                      ceil_div<std::int64_t>(columns.count, kStripColumns), tile.x,
                                      tile.sums + row * kTokens);
  }
}

template <int kTokens>
void compute(const Problem& problem, const Tile& tile) {
  for (std::int64_t first = 0; first < problem.in(); first += kBlockFloats / kTokens) {
    const Range columns = Range{0, problem.in()}.part(first, kBlockFloats / kTokens);
    stage<kTokens>(problem.x, tile.tokens, columns, tile.x);
    if (has_integer_sums(problem)) {
      add_block<kTokens, true, std::int8_t>(problem.weight, tile, columns);
    } else {
      with_value_type(problem.weight.format.dtype,
                      [&]<class T>(T) { add_block<kTokens, false, T>(problem.weight, tile, columns); });
    }
  }
  float sums[kTileFeatures] = {};
  for (std::int64_t token = 0; token < tile.tokens.count; ++token) {
    for (std::int64_t row = 0; row < tile.features.count; ++row) sums[row] = tile.sums[row * kTokens + token];
    finish(problem, tile.tokens.first + token, tile.features, sums);
  }
}

// A tile costs kTileUs for a million weights, however few of its tokens are real.
template <int kTokens, int kTileUs>
double serial_us(const Problem& problem) {
  constexpr double kCallUs = 0.1;
  constexpr double kWidenUs = 500;
  constexpr double kElementUs = 2e-3;  // to stage an input, or to finish an output
  const DType dtype = problem.weight.format.dtype;
  const double tile_us = kTileUs + (dtype == DType::float16 || dtype == DType::float8_e4m3fn ? kWidenUs : 0);
  return kCallUs +
         tile_us * million_weights(problem) * static_cast<double>(ceil_div<std::int64_t>(problem.tokens(), kTokens)) +
         kElementUs * static_cast<double>(problem.tokens()) * static_cast<double>(problem.in() + problem.out());
}

template <int kTokens, int kTileUs>
constexpr TiledKernel kTiled{.token_multiple = kTokens,
                             .tile_tokens = kTokens,
                             .tile_features = kTileFeatures,
                             .block_columns = kBlockFloats / kTokens,
                             .serial_us = serial_us<kTokens, kTileUs>,
                             .compute = compute<kTokens>};

}  // namespace

constexpr Kernel kSemiPortableDecode = tiled_row<kTiled<1, 160>>("semi.portable.decode", Pattern::semi, supports_all);
constexpr Kernel kSemiPortablePrefill =
    tiled_row<kTiled<kPrefillTokens, 800>>("semi.portable.prefill", Pattern::semi, supports_all);

}  // namespace nullskip::cpu
