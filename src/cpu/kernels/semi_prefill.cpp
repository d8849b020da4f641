// 2:4 for many tokens. A vector's lanes are tokens: x is [column][token], and the sums are [feature][token].
//
// A place then only selects an address, and each weight is broadcast against a tile's tokens. Rows pick different
// columns, so every product loads x from L1, and those loads are the bound. With AVX-512 a core does about one of them
// in a cycle, but two products. So there a strip's last group is multiplied as if it were dense, by four rows that
// share their loads. Its zeros change no sum.
#include <cstring>
#include <type_traits>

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

constexpr int kTileVectors = kLevel == Level::avx512 ? 4 : 6;
constexpr std::int64_t kBlockColumns = 128;  // x then takes 32 KiB of L1 with AVX-512, and 24 with AVX2
constexpr std::int64_t kBlockStrips = kBlockColumns / kStripColumns;
constexpr int kSparseSlots = kLevel == Level::avx512 ? kStripSlots - 2 : kStripSlots;

// A panel's part of a block of columns, in floats.
struct Piece {
  Panel<float> sparse;
  std::int64_t strips;
  const void* next;  // the values of the next panel, which lie a whole row of strips away
  std::int64_t value_bytes;
  alignas(kCacheLine) float widened[kBlockStrips * kPanelStripValues];
  alignas(kCacheLine) float last_groups[kBlockStrips][kGroupColumns][kPanelRows];
};

template <int kRows, int kVectors>
struct Totals {
  static constexpr std::int64_t kPitch = kVectors * kLanes;

  // Four rows get their weights from one load.
  NULLSKIP_INLINE static Floats weight(const float* rows, int row) {
    return kRows < 4 ? all(rows[row]) : pick(load_four(rows + row / 4 * 4), row % 4);
  }

  NULLSKIP_INLINE void add_slots(const float* values, const std::uint16_t* row_places, const float* x) {
    std::uint64_t places[ceil_div(kRows, 4)] = {};
    std::memcpy(places, row_places, kRows * semi::kPlacesBytes);
    NULLSKIP_UNROLL
    for (int slot = 0; slot < kSparseSlots; ++slot) {
      NULLSKIP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const std::uint64_t place = scaled_bits<3, sizeof(float) * kPitch>(places[r / 4], 16 * (r % 4) + 2 * slot);
        const float* inputs = after_bytes(x, place) + slot / 2 * kGroupColumns * kPitch;
        const Floats value = weight(values + slot * kPanelRows, r);
        NULLSKIP_UNROLL
        for (int v = 0; v < kVectors; ++v) add_product(rows[r][v], value, load_vector(inputs + v * kLanes));
      }
    }
  }

  NULLSKIP_INLINE void add_column(const float* values, const float* x) {
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats inputs = in_register(load_vector(x + v * kLanes));
      NULLSKIP_UNROLL
      for (int r = 0; r < kRows; ++r) add_product(rows[r][v], weight(values, r), inputs);
    }
  }

  Floats rows[kRows][kVectors];
};

// Narrow tiles take more rows, to keep 8 additions in flight. The next panel is prefetched at the pace at which this
// one is used.
template <int kVectors>
void accumulate(const Piece& piece, const float* x, float* sums, bool integers) {
  constexpr int kRows = kVectors == 1 ? 8 : 4 * kVectors + 4 <= kRegisters ? 4 : 2;
  constexpr std::int64_t kPitch = kVectors * kLanes;
  std::int64_t prefetched = 0;
  for (int row = 0; row < kPanelRows; row += kRows, sums += kRows * kPitch) {
    Totals<kRows, kVectors> totals;
    NULLSKIP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NULLSKIP_UNROLL
      for (int v = 0; v < kVectors; ++v) totals.rows[r][v] = begin_totals(sums + r * kPitch + v * kLanes, integers);
    }
    for (std::int64_t strip = 0; strip < piece.strips; ++strip, prefetched += kRows * kStripSlots * piece.value_bytes) {
      const float* inputs = x + strip * kStripColumns * kPitch;
      prefetch<Cache::l2>(piece.next, prefetched, kRows * kStripSlots * sizeof(float));
      totals.add_slots(piece.sparse.values + strip * kPanelStripValues + row,
                       piece.sparse.places + strip * kPanelRows + row, inputs);
      NULLSKIP_UNROLL
      for (int column = 2 * kSparseSlots; column < kStripColumns; ++column) {
        totals.add_column(&piece.last_groups[strip][column % kGroupColumns][row], inputs + column * kPitch);
      }
    }
    NULLSKIP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NULLSKIP_UNROLL
      for (int v = 0; v < kVectors; ++v) end_totals(sums + r * kPitch + v * kLanes, totals.rows[r][v], integers);
    }
  }
}

template <class T>
void prepare(Panel<T> panel, Piece& piece) {
  if constexpr (std::is_same_v<T, float>) {
    piece.sparse = panel;
  } else {
    piece.sparse = {piece.widened, panel.places};
    for (std::int64_t i = 0; i < piece.strips * kPanelStripValues; i += kLanes) {
      store_vector(piece.widened + i, load_vector(panel.values + i));
    }
  }
  if constexpr (kSparseSlots < kStripSlots) {
    for (std::int64_t strip = 0; strip < piece.strips; ++strip) {
      const Ints places = load_integers(panel.places + strip * kPanelRows) >> 2 * kSparseSlots;
      const T* values = panel.values + strip * kPanelStripValues + kSparseSlots * kPanelRows;
      const Floats first = load_vector(values);
      const Floats second = load_vector(values + kPanelRows);
      NULLSKIP_UNROLL
      for (int column = 0; column < kGroupColumns; ++column) {
        store_vector(piece.last_groups[strip][column], (places & 3) == column  ? first
                                                       : places >> 2 == column ? second
                                                                               : Floats{});
      }
    }
  }
}

template <class T>
void add_block(const Problem& problem, const Tile& tile, Range columns, decltype(accumulate<1>)* add_piece) {
  const Panels<T> weight(problem.weight);
  Piece piece;
  piece.strips = columns.count / kStripColumns;
  piece.value_bytes = sizeof(T);
  for (std::int64_t row = 0; row < tile.features.count; row += kPanelRows) {
    const Panel<T> next = weight.at(tile.features.first + row + kPanelRows, columns.first);
    piece.next = next.values;
    prefetch<Cache::l1>(next.places, 0, kBlockStrips * kPanelRows * semi::kPlacesBytes + kCacheLine);
    prepare(weight.at(tile.features.first + row, columns.first), piece);
    add_piece(piece, tile.x, tile.sums + row * token_pitch(tile), has_integer_sums(problem));
  }
}

void compute(const Problem& problem, const Tile& tile) {
  decltype(accumulate<1>)* add_piece = nullptr;
  with_count<kTileVectors>(token_pitch(tile) / kLanes, [&](auto vectors) { add_piece = accumulate<vectors()>; });
  for (std::int64_t column = 0; column < problem.in(); column += kBlockColumns) {
    const Range columns = block_at(problem, column, kBlockColumns);
    stage_transposed(problem, tile, columns);
    with_value_type(problem.weight.format.dtype, [&]<class T>(T) { add_block<T>(problem, tile, columns, add_piece); });
  }
  finish_transposed(problem, tile);
}

double serial_us(const Problem& problem) {
  const double tile_cycles = 1 + widening_cycles(problem) / kLanes;
  const double us = TokenVectors(problem, kSemiPrefill).us(tile_cycles, 0.6);
  return call_us(problem, kSemiPrefill, million_weights(problem) / 2 * us);
}

}  // namespace

constexpr TiledKernel kSemiPrefill{.token_multiple = kLanes,
                                   .tile_tokens = kTileVectors * kLanes,
                                   .tile_features = 1024,
                                   .block_columns = kBlockColumns,
                                   .serial_us = serial_us,
                                   .compute = compute};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
