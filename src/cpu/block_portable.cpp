// Products of blocks in plain C++, over Layout::cpu and the schedule in tiling.h. A vector's lanes are outputs.
//
// x is staged as floats in [token][column], and the sums are [token][feature]. Codes are multiplied as floats too, and
// the stages of int8 are added in int32. x's group scales are applied as it is staged.
//
// Decode streams the weight once for each token. Prefill widens 16 features of a stage's stored columns into a panel,
// which then serves all of the tile's tokens, six at a time.
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/block.h"
#include "cpu/epilogue.h"
#include "cpu/vectorized.h"

namespace nullskip::cpu {
namespace {

template <class T>
void widen(const T* __restrict from, std::int64_t count, float* __restrict to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = to_float(from[i]);
}

// One stage of a tile.
struct Stage {
  Tile tile;
  Range columns;
  bool integer_sums;

  [[nodiscard]] float* x(std::int64_t token) const { return tile.x + token * columns.count; }
  [[nodiscard]] float* sums(std::int64_t token) const {
    return tile.sums + token * round_up(tile.features.count, kFeatureMultiple);
  }

  void add(std::int64_t token, Range features, const float* __restrict totals) const {
    float* __restrict to = sums(token) + (features.first - tile.features.first);
    if (integer_sums) {
      for (std::int64_t i = 0; i < features.count; ++i) to[i] = add_as_integers(to[i], totals[i]);
    } else {
      for (std::int64_t i = 0; i < features.count; ++i) to[i] += totals[i];
    }
  }
};

template <class T>
void stage_x(const MatrixView& x, const Stage& stage) {
  const Range tokens = stage.tile.tokens;
  const T* from = static_cast<const T*>(x.data) + tokens.first * x.row_stride + stage.columns.first * x.col_stride;
  if (x.col_stride == 1) {
    for (std::int64_t t = 0; t < tokens.count; ++t) widen(from + t * x.row_stride, stage.columns.count, stage.x(t));
    return;
  }
  for (std::int64_t column = 0; column < stage.columns.count; ++column, from += x.col_stride) {
    for (std::int64_t t = 0; t < tokens.count; ++t) stage.x(t)[column] = to_float(from[t * x.row_stride]);
  }
}

void scale_groups(const MatrixView& scales, const Stage& stage) {
  for (std::int64_t t = 0; t < stage.tile.tokens.count; ++t) {
    for (std::int64_t first = 0; first < stage.columns.count; first += kScaleGroup) {
      const Range group = stage.columns.part(stage.columns.first + first, kScaleGroup);
      const float scale = load(scales, stage.tile.tokens.first + t, group.first / kScaleGroup);
      float* x = stage.x(t) + first;
      for (std::int64_t i = 0; i < group.count; ++i) x[i] *= scale;
    }
  }
}

struct Decode {
  static constexpr std::int64_t kTokens = 1;
  static constexpr std::int64_t kTileTokens = 1;
  static constexpr std::int64_t kTileFeatures = 256;
  static constexpr std::int64_t kFeatures = 128;
  static constexpr std::int64_t kColumns = kExactProducts;
  static constexpr double kWeightUs = 1e-4;

  // Several columns at once, since each pass takes the totals through memory.
  template <int kCount, class T>
  static void add_columns(const T* __restrict values, const Patch& patch, const float* __restrict x,
                          float* __restrict totals) {
    for (std::int64_t row = 0; row < patch.features().count; ++row) {
      float sum = 0;
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) sum += to_float(values[i * patch.pitch() + row]) * x[i];
      totals[row] += sum;
    }
  }

  template <class T>
  static void multiply(const Patch& patch, const Stage& stage) {
    constexpr int kStep = 8;
    float totals[kFeatures] = {};
    patch.for_each_run<T>([&](const T* values, Range run) {
      const float* x = stage.x(0) + run.first;
      std::int64_t i = 0;
      for (; i + kStep <= run.count; i += kStep) add_columns<kStep>(values + i * patch.pitch(), patch, x + i, totals);
      for (; i < run.count; ++i) add_columns<1>(values + i * patch.pitch(), patch, x + i, totals);
    });
    stage.add(0, patch.features(), totals);
  }
};

struct Prefill {
  static constexpr std::int64_t kTokens = 6;  // with kFeatures, 12 of AVX2's 16 registers
  static constexpr std::int64_t kTileTokens = 72;
  static constexpr std::int64_t kTileFeatures = 512;
  static constexpr std::int64_t kFeatures = 16;
  static constexpr std::int64_t kColumns = 512;
  static constexpr double kWeightUs = 2e-4;

  using Vector [[gnu::vector_size(32)]] = float;
  static constexpr int kVectors = kFeatures * sizeof(float) / sizeof(Vector);

  // The stored columns of a patch, with zeros for the features that it lacks.
  struct Panel {
    alignas(kCacheLine) float values[kColumns][kFeatures];
    std::int32_t columns[kColumns];
    std::int64_t count = 0;
  };

  template <class T>
  static void gather(const Patch& patch, Panel& panel) {
    const std::int64_t features = patch.features().count;
    patch.for_each_run<T>([&](const T* values, Range run) {
      float(*to)[kFeatures] = panel.values + panel.count;
      if (features == kFeatures) {
        for (std::int64_t i = 0; i < run.count; ++i) widen(values + i * patch.pitch(), kFeatures, to[i]);
      } else {
        std::memset(to, 0, run.count * sizeof(*to));
        for (std::int64_t i = 0; i < run.count; ++i) widen(values + i * patch.pitch(), features, to[i]);
      }
      std::iota(panel.columns + panel.count, panel.columns + panel.count + run.count, run.first);
      panel.count += run.count;
    });
  }

  static void multiply_tokens(const Panel& panel, const Stage& stage, std::int64_t token, Range features) {
    Vector totals[kTokens][kVectors] = {};
    for (std::int64_t i = 0; i < panel.count; ++i) {
#pragma GCC unroll 6
      for (int t = 0; t < kTokens; ++t) {
        const float x = stage.x(token + t)[panel.columns[i]];
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) totals[t][v] += reinterpret_cast<const Vector*>(panel.values[i])[v] * x;
      }
    }
    float rows[kTokens][kFeatures];
    std::memcpy(rows, totals, sizeof(rows));
    for (int t = 0; t < kTokens; ++t) stage.add(token + t, features, rows[t]);
  }

  template <class T>
  static void multiply(const Patch& patch, const Stage& stage) {
    Panel panel;
    gather<T>(patch, panel);
    for (std::int64_t token = 0; token < stage.tile.tokens.count; token += kTokens) {
      multiply_tokens(panel, stage, token, patch.features());
    }
  }
};

template <class Regime>
void fill(const Problem& problem, const Stage& stage) {
  with_value_type(problem.x.dtype, [&]<class T>(T) { run_vectorized([&] { stage_x<T>(problem.x, stage); }); });
  if (problem.group_scales.x.data != nullptr) run_vectorized([&] { scale_groups(problem.group_scales.x, stage); });
  const std::int64_t tokens = stage.tile.tokens.count;
  std::fill(stage.x(tokens), stage.x(round_up(tokens, Regime::kTokens)), 0.0F);
}

// A stage in which the tile stores nothing costs only the search for its blocks.
template <class Regime>
void compute(const Problem& problem, const Tile& tile) {
  static_assert(Regime::kColumns <= kExactProducts && Regime::kColumns % kScaleGroup == 0);
  const block::Blocks weight(problem.weight);
  Stage stage{tile, {}, has_integer_sums(problem)};
  for (std::int64_t column = 0; column < problem.in(); column += Regime::kColumns) {
    stage.columns = Range{0, problem.in()}.part(column, Regime::kColumns);
    bool filled = false;
    for (std::int64_t feature = tile.features.first; feature < tile.features.end();) {
      const Patch patch(weight, tile.features.part(feature, Regime::kFeatures), stage.columns);
      feature = patch.features().end();
      if (patch.empty()) continue;
      if (!std::exchange(filled, true)) fill<Regime>(problem, stage);
      with_value_type(problem.weight.format.dtype,
                      [&]<class T>(T) { run_vectorized([&] { Regime::template multiply<T>(patch, stage); }); });
    }
  }
  for (std::int64_t t = 0; t < tile.tokens.count; ++t)
    finish(problem, tile.tokens.first + t, tile.features, stage.sums(t));
}

template <class Regime>
double serial_us(const Problem& problem) {
  constexpr double kCallUs = 0.1;
  constexpr double kElementUs = 5e-4;  // to stage an input, or to finish an output
  const Format& format = problem.weight.format;
  const double weights = static_cast<double>(format.blocks) * format.block.cols * round_up(format.block.rows, 16);
  return kCallUs + Regime::kWeightUs * weights * static_cast<double>(ceil_div(problem.tokens(), Regime::kTokens)) +
         kElementUs * static_cast<double>(problem.tokens()) * static_cast<double>(problem.in() + problem.out());
}

template <class Regime>
constexpr TiledKernel kTiled{.token_multiple = Regime::kTokens,
                             .feature_multiple = kScaleGroup,
                             .tile_tokens = Regime::kTileTokens,
                             .tile_features = Regime::kTileFeatures,
                             .block_columns = Regime::kColumns,
                             .serial_us = serial_us<Regime>,
                             .compute = compute<Regime>};

template <class Regime>
constexpr Kernel row(const char* name) {
  Kernel kernel = tiled_row<kTiled<Regime>>(name, Pattern::block, supports_all);
  kernel.takes_group_scales = true;
  return kernel;
}

}  // namespace

constexpr Kernel kBlockPortableDecode = row<Decode>("block.portable.decode");
constexpr Kernel kBlockPortablePrefill = row<Prefill>("block.portable.prefill");

}  // namespace nullskip::cpu
