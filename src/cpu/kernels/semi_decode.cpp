// 2:4 for few tokens. A vector's lanes are outputs, and the weight streams through once.
//
// A group's four inputs fill each quarter of a register, and one permute, steered by the places, gives each lane the
// input that its weight needs. x is [token][column] and the sums are [token][feature].
//
// Like prefill, it adds a row's products in the order of its columns, so a token's result does not depend on its batch.
#include "cpu/kernels/cost.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/staging.h"
#include "cpu/semi_panels.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

using semi::kGroupColumns;
using semi::kPanelRows;
using semi::kStripColumns;
using semi::kStripSlots;

static_assert(kStripColumns == kColumnMultiple);

constexpr int kTileTokens = kLevel == Level::portable ? 4 : 8;
constexpr std::int64_t kBlockColumns = 16384;

// Few tokens take several vectors of rows, to hide the latency of the additions and to keep more misses in flight.
template <class T, int kTokens, int kVectors>
void accumulate(const Panels<T>& weight, std::int64_t row, Range columns, const float* x, float* sums,
                std::int64_t sums_pitch, bool integers) {
  Panel<T> panels[kVectors];
  Floats totals[kVectors][kTokens];
  NULLSKIP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const std::int64_t lane = (row + v * kLanes) % kPanelRows;
    const Panel<T> panel = weight.at(row + v * kLanes - lane, columns.first);
    panels[v] = {panel.values + lane, panel.places + lane};
    NULLSKIP_UNROLL
    for (int t = 0; t < kTokens; ++t) totals[v][t] = begin_totals(sums + t * sums_pitch + v * kLanes, integers);
  }
  for (std::int64_t strip = 0; strip < columns.count / kStripColumns; ++strip) {
    Words places[kVectors];
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      places[v] = bits_as<Words>(load_integers(panels[v].places + strip * kPanelRows));
      if (v * kLanes % kPanelRows != 0) continue;
      prefetch<Cache::l1>(panels[v].values + strip * kPanelStripValues, kStreamAhead, kPanelStripValues * sizeof(T));
      prefetch<Cache::l1>(panels[v].places + strip * kPanelRows, kStreamAhead / 4);
    }
    NULLSKIP_UNROLL
    for (int slot = 0; slot < kStripSlots; slot += 2) {
      const float* group = x + strip * kStripColumns + slot / 2 * kGroupColumns;
      NULLSKIP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const T* values = panels[v].values + strip * kPanelStripValues + slot * kPanelRows;
        const Floats first = load_vector(values);
        const Floats second = load_vector(values + kPanelRows);
        NULLSKIP_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Floats inputs = load_four(group + t * columns.count);
          totals[v][t] = fma(first, pick(inputs, places[v]), totals[v][t]);
          totals[v][t] = fma(second, pick(inputs, places[v] >> 2), totals[v][t]);
        }
        places[v] >>= 4;
      }
    }
  }
  NULLSKIP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    NULLSKIP_UNROLL
    for (int t = 0; t < kTokens; ++t) end_totals(sums + t * sums_pitch + v * kLanes, totals[v][t], integers);
  }
}

template <class T, int kTokens>
void add_block(const Problem& problem, const Tile& tile, Range columns) {
  constexpr int kVectors = kTokens == 1 ? 4 : kTokens <= 4 ? 2 : 1;
  static_assert(kFeatureMultiple % (kVectors * kLanes) == 0);
  const Panels<T> weight(problem.weight);
  for (std::int64_t row = 0; row < tile.features.count; row += kVectors * kLanes) {
    accumulate<T, kTokens, kVectors>(weight, tile.features.first + row, columns, tile.x, tile.sums + row,
                                     feature_pitch(tile), has_integer_sums(problem));
  }
}

void compute(const Problem& problem, const Tile& tile) {
  const std::int64_t block_columns = has_integer_sums(problem) ? 2 * kExactProducts : kBlockColumns;
  for (std::int64_t column = 0; column < problem.in(); column += block_columns) {
    const Range columns = block_at(problem, column, block_columns);
    stage(problem, tile, columns);
    with_value_type(problem.weight.format.dtype, [&]<class T>(T) {
      with_count<kTileTokens>(tile.tokens.count, [&](auto tokens) { add_block<T, tokens()>(problem, tile, columns); });
    });
  }
  finish(problem, tile);
}

double serial_us(const Problem& problem) {
  constexpr double kTokenCycles = kLevel == Level::portable ? 3.5 : 1.2;
  return decode_us(problem, kSemiDecode, million_weights(problem) / 2, kTokenCycles);
}

}  // namespace

constexpr TiledKernel kSemiDecode{.token_multiple = 1,
                                  .tile_tokens = kTileTokens,
                                  .tile_features = 512,
                                  .block_columns = kBlockColumns,
                                  .serial_us = serial_us,
                                  .compute = compute};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
