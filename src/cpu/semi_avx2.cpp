// 2:4 products with AVX2, over Layout::cpu and the schedule in tiling.h.
//
// Decode: a vector's lanes are a panel's 8 outputs. A group's four inputs are broadcast to both halves of a register,
// and one vpermilps, steered by the places, gives each lane the input that its weight needs. Weights stream through
// once.
//
// Prefill: a vector's lanes are 8 tokens. x is transposed, so a place only selects an address, and each weight is
// broadcast against up to 64 tokens. Rows pick different columns and so share no loads: every product reads x from L1.
//
// Both add a row's products in the order of its columns, so a token's result does not depend on the rest of its batch.
// Codes are multiplied as floats too, and the blocks of int8 are added in int32.
#ifdef __x86_64__

#include <type_traits>

#include "cpu/avx2.h"
#include "cpu/epilogue.h"
#include "cpu/semi.h"

namespace nullskip::cpu::avx2 {
namespace {

using semi::kGroupColumns;
using semi::kPanelRows;
using semi::kStripColumns;
using semi::kStripSlots;

static_assert(kPanelRows == kLanes && kStripColumns == kColumnMultiple);

// The next block of at most `most` columns, in whole strips.
Range block_at(const Problem& problem, std::int64_t column, std::int64_t most) {
  return Range{0, round_up(problem.in(), kColumnMultiple)}.part(column, most);
}

// The bytes may lie past the weight's end, where a prefetch does nothing. Unless it is inlined early, GCC
// takes this function for one without effects and drops its calls.
template <std::int64_t kBytes>
[[gnu::always_inline]] inline void prefetch(const void* base, std::int64_t offset) {
  for (std::int64_t i = 0; i < kBytes; i += kCacheLine) __builtin_prefetch(static_cast<const char*>(base) + offset + i);
}

// Calls body(std::integral_constant<int, count>), for a count from 1 to kMost.
template <int kMost, class Body>
void with_count(std::int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// A block's totals go on from a tile's float sums. With integer sums they start from zero, and are added at the end.
NULLSKIP_AVX2_INLINE __m256 begin_totals(const float* sums, bool integers) {
  return integers ? _mm256_setzero_ps() : load_vector(sums);
}

NULLSKIP_AVX2_INLINE void end_totals(float* sums, __m256 totals, bool integers) {
  if (integers) {
    totals = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(load_vector(sums)), _mm256_cvtps_epi32(totals)));
  }
  store_vector(sums, totals);
}

namespace decode {

constexpr int kTileTokens = 8;
constexpr std::int64_t kTileFeatures = 256;
constexpr std::int64_t kBlockColumns = 4096;
constexpr std::int64_t kPrefetchBytes = 2048;  // the hardware's prefetcher stops at the end of each page

// x is [token][column] and the sums are [token][feature]. Few tokens take several panels, to hide the latency of the
// additions and to keep more cache misses in flight.
template <class T, int kTokens, int kPanels>
NULLSKIP_AVX2 void accumulate(const Panels<T>& weight, std::int64_t row, Range columns, const float* x, float* sums,
                              std::int64_t sums_pitch, bool integers) {
  Panel<T> panels[kPanels];
  __m256 totals[kPanels][kTokens];
  for (int p = 0; p < kPanels; ++p) {
    panels[p] = weight.at(row + p * kPanelRows, columns.first);
    for (int t = 0; t < kTokens; ++t) totals[p][t] = begin_totals(sums + t * sums_pitch + p * kPanelRows, integers);
  }
  for (std::int64_t strip = 0; strip < columns.count / kStripColumns; ++strip) {
    __m256i places[kPanels];
    for (int p = 0; p < kPanels; ++p) {
      places[p] = _mm256_cvtepu16_epi32(load_halves(panels[p].places + strip * kPanelRows));
      prefetch<kPanelStripValues * sizeof(T)>(panels[p].values + strip * kPanelStripValues, kPrefetchBytes);
    }
#pragma GCC unroll 4
    for (int slot = 0; slot < kStripSlots; slot += 2) {
      const float* group = x + strip * kStripColumns + slot / 2 * kGroupColumns;
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) {
        const T* values = panels[p].values + strip * kPanelStripValues + slot * kPanelRows;
        const __m256 first = load_vector(values);
        const __m256 second = load_vector(values + kPanelRows);
        const __m256i second_places = _mm256_srli_epi32(places[p], 2);  // vpermilps reads only the two lowest bits
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const __m256 inputs = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(group + t * columns.count));
          totals[p][t] = _mm256_fmadd_ps(first, _mm256_permutevar_ps(inputs, places[p]), totals[p][t]);
          totals[p][t] = _mm256_fmadd_ps(second, _mm256_permutevar_ps(inputs, second_places), totals[p][t]);
        }
        places[p] = _mm256_srli_epi32(places[p], 4);
      }
    }
  }
  for (int p = 0; p < kPanels; ++p) {
    for (int t = 0; t < kTokens; ++t) end_totals(sums + t * sums_pitch + p * kPanelRows, totals[p][t], integers);
  }
}

template <class T, int kTokens>
void compute_as(const Problem& problem, const Tile& tile) {
  constexpr int kPanels = kTokens == 1 ? 4 : kTokens <= 4 ? 2 : 1;
  static_assert(kFeatureMultiple % (kPanels * kPanelRows) == 0);
  const Panels<T> weight(problem.weight);
  const std::int64_t pitch = round_up(tile.features.count, kFeatureMultiple);
  const bool integers = has_integer_sums(problem);
  const std::int64_t block_columns = integers ? 2 * kExactProducts : kBlockColumns;
  for (std::int64_t column = 0; column < problem.in(); column += block_columns) {
    const Range columns = block_at(problem, column, block_columns);
    stage(problem.x, tile.tokens, columns, tile.x);
    for (std::int64_t row = 0; row < tile.features.count; row += kPanels * kPanelRows) {
      accumulate<T, kTokens, kPanels>(weight, tile.features.first + row, columns, tile.x, tile.sums + row, pitch,
                                      integers);
    }
  }
  for (int t = 0; t < kTokens; ++t) cpu::finish(problem, tile.tokens.first + t, tile.features, tile.sums + t * pitch);
}

void compute(const Problem& problem, const Tile& tile) {
  with_value_type(problem.weight.format.dtype, [&]<class T>(T) {
    with_count<kTileTokens>(tile.tokens.count, [&](auto tokens) { compute_as<T, tokens()>(problem, tile); });
  });
}

// Bound by memory for the first few tokens, and by the permutes after that.
double serial_us(const Problem& problem) {
  constexpr double kBytesPerUs = 30e3;
  constexpr double kTokenUs = 15;  // for a million weights
  return std::max(static_cast<double>(problem.weight.bytes) / kBytesPerUs,
                  million_weights(problem) * kTokenUs * static_cast<double>(problem.tokens()));
}

constexpr TiledKernel kTiled{.token_multiple = 1,
                             .tile_tokens = kTileTokens,
                             .tile_features = kTileFeatures,
                             .block_columns = kBlockColumns,
                             .serial_us = serial_us,
                             .compute = compute};

}  // namespace decode

namespace prefill {

constexpr int kTileTokens = 64;
constexpr int kTileVectors = kTileTokens / kLanes;
constexpr std::int64_t kTileFeatures = 512;
constexpr std::int64_t kBlockColumns = 96;  // with 64 tokens, 24 KiB: the block stays in the smallest L1 caches
constexpr std::int64_t kBlockStrips = kBlockColumns / kStripColumns;

// x is [column][token] and the sums are [feature][token]. Narrow tiles take several rows, to keep 8 additions in
// flight. The next panel lies a whole row of strips away, so its values are prefetched at the pace at which these are
// used.
template <int kVectors>
NULLSKIP_AVX2 void accumulate(Panel<float> panel, std::int64_t strips, const float* x, float* sums, const void* next,
                              bool integers) {
  constexpr int kRows = kVectors == 1 ? 8 : kVectors <= 3 ? 4 : kVectors <= 6 ? 2 : 1;
  constexpr std::int64_t kPitch = kVectors * kLanes;
  constexpr std::int64_t kStepBytes = sizeof(float) * kRows * kStripSlots;
  for (int row = 0; row < kPanelRows; row += kRows, sums += kRows * kPitch) {
    __m256 totals[kRows][kVectors];
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) totals[r][v] = begin_totals(sums + r * kPitch + v * kLanes, integers);
    }
    for (std::int64_t strip = 0; strip < strips; ++strip) {
      const float* values = panel.values + strip * kPanelStripValues + row;
      const std::uint16_t* places = panel.places + strip * kPanelRows + row;
      prefetch<kStepBytes>(next, (row / kRows * strips + strip) * kStepBytes);
#pragma GCC unroll 8
      for (int slot = 0; slot < kStripSlots; ++slot) {
        const float* group = x + (strip * kStripColumns + slot / 2 * kGroupColumns) * kPitch;
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const float* inputs = group + (places[r] >> (2 * slot) & 3) * kPitch;
          const __m256 value = _mm256_broadcast_ss(values + slot * kPanelRows + r);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            totals[r][v] = _mm256_fmadd_ps(value, load_vector(inputs + v * kLanes), totals[r][v]);
          }
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) end_totals(sums + r * kPitch + v * kLanes, totals[r][v], integers);
    }
  }
}

// A broadcast cannot convert, so narrower values pass through a buffer.
template <class T>
NULLSKIP_AVX2 Panel<float> widen(Panel<T> panel, std::int64_t strips, float* buffer) {
  if constexpr (std::is_same_v<T, float>) {
    return panel;
  } else {
    for (std::int64_t i = 0; i < strips * kPanelStripValues; i += kLanes) {
      store_vector(buffer + i, load_vector(panel.values + i));
    }
    return {buffer, panel.places};
  }
}

template <class T, int kVectors>
void compute_as(const Problem& problem, const Tile& tile) {
  constexpr std::int64_t kPitch = kVectors * kLanes;
  const Panels<T> weight(problem.weight);
  alignas(kCacheLine) float buffer[kBlockStrips * kPanelStripValues];
  for (std::int64_t column = 0; column < problem.in(); column += kBlockColumns) {
    const Range columns = block_at(problem, column, kBlockColumns);
    const std::int64_t strips = columns.count / kStripColumns;
    stage_transposed(problem.x, {tile.tokens.first, kPitch}, columns, tile.x);
    for (std::int64_t row = 0; row < tile.features.count; row += kPanelRows) {
      const Panel<T> next = weight.at(tile.features.first + row + kPanelRows, column);
      prefetch<kBlockStrips * kPanelRows * semi::kPlacesBytes + kCacheLine>(next.places, 0);
      accumulate<kVectors>(widen(weight.at(tile.features.first + row, column), strips, buffer), strips, tile.x,
                           tile.sums + row * kPitch, next.values, has_integer_sums(problem));
    }
  }
  finish_transposed(problem, tile);
}

void compute(const Problem& problem, const Tile& tile) {
  with_value_type(problem.weight.format.dtype, [&]<class T>(T) {
    with_count<kTileVectors>(ceil_div<std::int64_t>(tile.tokens.count, kLanes),
                             [&](auto vectors) { compute_as<T, vectors()>(problem, tile); });
  });
}

double serial_us(const Problem& problem) {
  constexpr double kTileUs = 90;  // both for a million weights
  constexpr double kVectorUs = 85;
  const std::int64_t vectors = ceil_div<std::int64_t>(problem.tokens(), kLanes);
  return million_weights(problem) * (kTileUs * static_cast<double>(ceil_div<std::int64_t>(vectors, kTileVectors)) +
                                     kVectorUs * static_cast<double>(vectors));
}

constexpr TiledKernel kTiled{.token_multiple = kLanes,
                             .tile_tokens = kTileTokens,
                             .tile_features = kTileFeatures,
                             .block_columns = kBlockColumns,
                             .serial_us = serial_us,
                             .compute = compute};

}  // namespace prefill
}  // namespace
}  // namespace nullskip::cpu::avx2

namespace nullskip::cpu {

constexpr Kernel kSemiAvx2Decode = tiled_row<avx2::decode::kTiled>("semi.avx2.decode", Pattern::semi, avx2::supports);
constexpr Kernel kSemiAvx2Prefill =
    tiled_row<avx2::prefill::kTiled>("semi.avx2.prefill", Pattern::semi, avx2::supports);

}  // namespace nullskip::cpu

#endif
