// The product that block prefill and int8 prefill end in: a few rows that all store the same columns.
//
// A vector's lanes are tokens: x is [column][token], and the sums are [feature][token]. A few rows share each load of x
// and a few vectors each broadcast, so the multipliers are the bound. For int8, a "column" is a word of several codes.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include "cpu/kernels/epilogue.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

inline constexpr int kDenseRows = 16;                                                           // at most, in a panel
inline constexpr int kDenseVectors = kRegisters == 32 ? 6 : kLevel == Level::portable ? 2 : 3;  // of tokens at a time
inline constexpr int kDenseTileTokens = 96;

// Of floats, or of words.
template <class Value>
struct DensePanel {
  const Value* values;  // [column][row]
  std::int64_t pitch;
  const std::int32_t* offsets;  // of each column in x
  std::int64_t columns;
  const float* scales = nullptr;        // only for words: each token's, if its totals join the sums as floats
  Value first_totals[kDenseRows] = {};  // likewise
};

// Memory that the next panels are made from. It is prefetched at an even pace, during the first tokens' products.
struct Upcoming {
  const void* first = nullptr;
  std::int64_t step = 0;  // in bytes, for each column of four rows
  std::int64_t done = 0;
};

template <int kRows, int kVectors, class Value>
[[gnu::noinline]] void multiply_rows(const DensePanel<Value>& panel, int row, const Tile& tile, std::int64_t token,
                                     float* sums, bool integers, Upcoming& upcoming) {
  using Vector = decltype(all(Value{}));
  constexpr bool kWords = std::is_same_v<Vector, Words>;
  const float* const x = tile.x + token;
  const std::int64_t pitch = token_pitch(tile);
  Vector totals[kRows][kVectors];
  NULLSKIP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[r][v] = kWords ? all(panel.first_totals[row + r]) : Vector{};
    prefetch<Cache::l1>(sums, sizeof(float) * r * pitch, sizeof(Vector) * kVectors);
  }
  const void* const next = upcoming.first;
  const std::int64_t step = ceil_div<std::int64_t>(upcoming.step * kRows, 4);
  std::int64_t done = upcoming.done;
  upcoming.done += step * panel.columns;
  const Value* values = panel.values + row;
  const std::int64_t values_pitch = panel.pitch;
  for (const std::int32_t offset : std::span(panel.offsets, panel.columns)) {
    prefetch<Cache::l2>(next, done);
    const float* column = x + offset;
    Vector inputs[kVectors];
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) inputs[v] = in_register(load_bits<Vector>(column + v * kLanes));
    NULLSKIP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector value = all(values[r]);
      NULLSKIP_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[r][v] = fma(inputs[v], value, totals[r][v]);
    }
    values += values_pitch;
    done += step;
  }
  NULLSKIP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = sums + r * pitch + v * kLanes;
      if constexpr (!kWords) {
        add_totals(to, totals[r][v], integers);
      } else if (integers) {
        store_bits(to, load_bits<Words>(to) + totals[r][v]);
      } else {
        const Floats scales = load_vector(panel.scales + token + v * kLanes);
        store_vector(to, fma(to_floats(bits_as<Ints>(totals[r][v])), scales, load_vector(to)));
      }
    }
  }
}

// Adds the products of the panel's first rows to the tile's sums of `features`.
template <class Value>
void multiply_panel(const DensePanel<Value>& panel, const Tile& tile, Range features, bool integers,
                    Upcoming& upcoming) {
  const std::int64_t pitch = token_pitch(tile);
  Upcoming nothing{&panel};
  for (std::int64_t token = 0; token < pitch; token += kDenseVectors * kLanes) {
    with_count<kDenseVectors>((pitch - token) / kLanes, [&](auto vectors) {
      constexpr int kVectors = vectors();
      constexpr int kMostRows = 9 * kVectors + 2 <= kRegisters ? 8 : 4;
      float* sums = tile.sums + (features.first - tile.features.first) * pitch + token;
      int row = 0;
      const auto take = [&](auto rows) {
        for (; row + rows() <= features.count; row += rows()) {
          multiply_rows<rows(), kVectors>(panel, row, tile, token, sums + row * pitch, integers,
                                          token == 0 ? upcoming : nothing);
        }
      };
      take(std::integral_constant<int, kMostRows>{});
      take(std::integral_constant<int, 4>{});
      take(std::integral_constant<int, 1>{});
    });
  }
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
