// Unstructured weights for many tokens. A vector's lanes are tokens: x is [column][token], and the sums are
// [feature][token].
//
// An entry's column only selects an address, and its value is broadcast against a tile's tokens. Every product loads x,
// so a staged block is walked in windows that stay in L1, by all of the tile's rows in turn. A visit to a row has a
// fixed cost, so the sparsest weights take wider windows, and read x from L2.
#include <algorithm>

#include "cpu/kernels/cost.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/staging.h"
#include "cpu/unstructured_cursor.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

using unstructured::Entries;
using unstructured::kStepEntries;

constexpr int kTileVectors = kLevel == Level::avx512 ? 4 : 8;
constexpr std::int64_t kTileFeatures = 1024;
constexpr std::int64_t kBlockColumns = 1024;
constexpr std::int64_t kWindowBytes = 32768;
constexpr double kLeastEntries = 24;  // in a window of a row
constexpr int kRowsAhead = 8;

// A row's totals. Narrow tiles have several sets, so that additions need not wait for each other.
template <int kVectors>
struct Totals {
  static constexpr int kWays = kVectors == 1 ? 8 : kVectors == 2 ? 4 : kVectors <= 5 ? 2 : 1;

  NULLSKIP_INLINE void add(int place, Floats value, const float* x) {
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      add_product(sets[place % kWays][v], value, load_vector(x + v * kLanes));
    }
  }

  NULLSKIP_INLINE void add_to(float* sums) const {
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats sum = sets[0][v];
      NULLSKIP_UNROLL
      for (int way = 1; way < kWays; ++way) sum += sets[way][v];
      store_vector(sums + v * kLanes, load_vector(sums + v * kLanes) + sum);
    }
  }

  Floats sets[kWays][kVectors];
};

// The staged block starts at `first_column`, and the window ends at `end_column`.
template <class T, int kVectors>
void add_steps(const Entries& weight, Cursor* cursors, std::int64_t first_column, std::int64_t end_column,
               const Tile& tile) {
  constexpr std::int64_t kPitch = kVectors * kLanes;
  const T* const all_values = reinterpret_cast<const T*>(weight.values());
  const std::uint32_t* const all_gaps = weight.gaps();
  const float* const staged = tile.x;
  const float* const end = staged + (end_column - first_column) * kPitch;
  float* sums = tile.sums;
  for (Cursor *cursor = cursors, *last = cursors + tile.features.count; cursor < last; ++cursor, sums += kPitch) {
    const std::int64_t ahead = cursor[kRowsAhead].next;
    prefetch<Cache::l1>(all_values, ahead * kStepEntries * sizeof(T) + kCacheLine / 2,
                        sizeof(T) == 4 ? 2 * kCacheLine : 1);
    prefetch<Cache::l1>(all_gaps, ahead * sizeof(*all_gaps) + 16);
    std::int64_t step = cursor->next;
    const std::int64_t steps = cursor->end;
    if (step == steps) continue;
    const float* x = staged + (cursor->column + 1 - first_column) * kPitch;  // one past the column before
    Totals<kVectors> totals = {};
    for (; step < steps && x < end; ++step) {
      const T* values = all_values + step * kStepEntries;
      const Floats fours[] = {load_four(values), load_four(values + 4)};
      const std::uint32_t gaps = all_gaps[step];
      NULLSKIP_UNROLL
      for (int i = 0; i < kStepEntries; ++i) {
        x = after_bytes(x, scaled_bits<unstructured::kLongestGap, 4 * kPitch>(gaps, unstructured::gap_shift(i)));
        totals.add(i, pick(fours[i / 4], i % 4), x - kPitch);
      }
    }
    cursor->next = static_cast<std::int32_t>(step);
    cursor->column = static_cast<std::int32_t>(static_cast<std::uint64_t>(x - staged) / kPitch + first_column - 1);
    totals.add_to(sums);
  }
}

template <class T, int kVectors>
void add_entries(const Entries& weight, Cursor* cursors, std::int64_t first_column, std::int64_t end_column,
                 const Tile& tile) {
  constexpr std::int64_t kPitch = kVectors * kLanes;
  const T* values = reinterpret_cast<const T*>(weight.values());
  for (std::int64_t i = 0; i < tile.features.count; ++i) {
    Cursor cursor = cursors[i];
    if (cursor.next == cursor.end || weight.column(cursor.next) >= end_column) continue;
    Totals<kVectors> totals = {};
    for (; cursor.next < cursor.end && weight.column(cursor.next) < end_column; ++cursor.next) {
      totals.add(0, all(to_float(values[cursor.next])), tile.x + (weight.column(cursor.next) - first_column) * kPitch);
    }
    totals.add_to(tile.sums + i * kPitch);
    cursors[i] = cursor;
  }
}

std::int64_t window_columns(const Problem& problem, const Tile& tile) {
  const double for_entries = kLeastEntries * million_weights(problem) / std::max(million_entries(problem), 1e-6);
  const double columns = std::max(for_entries, kWindowBytes / static_cast<double>(4 * token_pitch(tile)));
  return ceil_div(kBlockColumns, static_cast<std::int64_t>(std::max(kBlockColumns / columns + 0.5, 1.0)));
}

void compute(const Problem& problem, const Tile& tile) {
  const Entries weight(problem.weight);
  const bool gapped = weight.geometry().gapped();
  decltype(add_steps<float, 1>)* add_window = nullptr;
  with_value_type(problem.weight.format.dtype, [&]<class T>(T) {
    with_count<kTileVectors>(token_pitch(tile) / kLanes, [&](auto vectors) {
      add_window = gapped ? add_steps<T, vectors()> : add_entries<T, vectors()>;
    });
  });
  Cursor cursors[kTileFeatures + kRowsAhead];
  for (std::int64_t i = 0; i < tile.features.count; ++i) cursors[i] = Cursor::of(weight, tile.features.first + i);
  std::fill_n(cursors + tile.features.count, kRowsAhead, Cursor{});

  const std::int64_t window = window_columns(problem, tile);
  for (std::int64_t first = 0; first < problem.in(); first += kBlockColumns) {
    stage_transposed(problem, tile, block_at(problem, first, kBlockColumns + (gapped ? kReach : 0)));
    const Range block = Range{0, problem.in()}.part(first, kBlockColumns);
    for (std::int64_t column = first; column < block.end(); column += window) {
      add_window(weight, cursors, first, block.part(column, window).end(), tile);
    }
  }
  finish_transposed(problem, tile);
}

double serial_us(const Problem& problem) {
  const double us = TokenVectors(problem, kUnstructuredPrefill).us(2, problem.weight.format.gapped ? 0.75 : 4);
  return call_us(problem, kUnstructuredPrefill, million_entries(problem) * us);
}

}  // namespace

constexpr TiledKernel kUnstructuredPrefill{.token_multiple = kLanes,
                                           .tile_tokens = kTileVectors * kLanes,
                                           .tile_features = kTileFeatures,
                                           .block_columns = kBlockColumns + kReach,
                                           .serial_us = serial_us,
                                           .compute = compute,
                                           .values_before = entries_before};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
