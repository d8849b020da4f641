// gapped_row.h with AVX-512. A vector's lanes are the entries of two steps: a turn.
//
// It loads all the columns that a turn spans, as whole cache lines, and permutes them. A variant has as many pairs of
// vectors as nearly all turns need. A first pass finds each turn's first line and its entries' places, eight turns at a
// time, so that the second has next to no scalar work.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cpu/simd/simd.h"
#include "cpu/unstructured_cursor.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::avx512 {

inline constexpr int kBatchTurns = 8;
inline constexpr int kPairColumns = 2 * kLanes;
inline constexpr int kRowVariants = 8;  // as many pairs hold the longest gaps, from any start
inline constexpr std::int64_t kRowReach = 2 * kBatchTurns * kReach;
inline constexpr std::int64_t kRowSpare = kRowVariants * kPairColumns;

// For a turn's mean span, its alignment, and 2.5 standard deviations.
inline int row_variant(const Problem& problem) {
  const double gap = million_weights(problem) / std::max(million_entries(problem), 1e-6);
  const double columns = kLanes * gap + 8 + 10 * std::min(0.8 * gap, 4.6);
  return static_cast<int>(std::min<double>(std::ceil(columns / kPairColumns), kRowVariants));
}

inline double entry_cycles(const Problem& problem) { return 0.25 + 0.125 * row_variant(problem); }

// from[places], for places under kPairs * kPairColumns. A permute picks within a pair, and higher bits among the pairs.
template <int kPairs>
NULLSKIP_INLINE Floats gather_near(const float* from, __m512i places) {
  if constexpr (kPairs == 1) {
    return _mm512_permutex2var_ps(load_vector(from), places, load_vector(from + kLanes));
  } else {
    constexpr int kLow = std::bit_floor(kPairs - 1U);
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask(places, _mm512_set1_epi32(kLow * kPairColumns)),
                                gather_near<kLow>(from, places),
                                gather_near<kPairs - kLow>(from + kLow * kPairColumns, places));
  }
}

struct Turns {
  static constexpr int kMost = 32 * kBatchTurns;
  static constexpr std::uint64_t kOnes = 0x0101010101010101;

  using Longs [[gnu::vector_size(64)]] = std::uint64_t;  // a lane is a turn

  template <int kByte>
  NULLSKIP_INLINE static Longs repeated(Longs v) {
    constexpr Longs kPlaces = (Longs{0, 8, 0, 8, 0, 8, 0, 8} + kByte) * kOnes;
    return bits_as<Longs>(_mm512_shuffle_epi8(bits_as<__m512i>(v), bits_as<__m512i>(kPlaces)));
  }

  // Fills a batch from some steps, or 16 if there are more. In each lane `start` is one past the column before.
  NULLSKIP_INLINE void locate(int first, const std::uint32_t* gaps, std::int64_t steps, Longs& start) {
    static_assert(unstructured::gap_shift(1) == 8 && unstructured::gap_shift(4) == 4);
    const auto present = static_cast<__mmask16>((1U << std::min<std::int64_t>(steps, kLanes)) - 1);
    const auto words = bits_as<Longs>(_mm512_maskz_loadu_epi32(present, gaps));
    const Longs even = words & 0xFFFFFFFFU;
    const Longs odd = words >> 32;

    // A gap a byte, and then their running sums.
    const Longs low = ((even | even << 28) & 15 * kOnes) * kOnes;
    const Longs high = ((odd | odd << 28) & 15 * kOnes) * kOnes + repeated<7>(low);
    const Longs spans = high >> 56;
    auto ends = bits_as<__m512i>(spans);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 7);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 6);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 4);

    const Longs starts = start + bits_as<Longs>(ends) - spans;
    const Longs lead = repeated<0>(starts % kLanes) - kOnes;
    const auto a = bits_as<__m512i>(low + lead);
    const auto b = bits_as<__m512i>(high + lead);
    store_bits(places[first], _mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), b));
    store_bits(places[first + 4], _mm512_permutex2var_epi64(a, _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15), b));
    store_bits(lines + first, starts / kLanes * kLanes);
    start += bits_as<Longs>(_mm512_permutexvar_epi64(_mm512_set1_epi64(7), ends));
  }

  template <int kPairs>
  NULLSKIP_INLINE Floats inputs(int turn, const float* staged) const {
    const __m512i at = _mm512_cvtepu8_epi32(load_bits<__m128i>(places[turn]));
    const float* from = opaque(staged + lines[turn]);
    if (kPairs == kRowVariants || places[turn][kLanes - 1] < kPairs * kPairColumns) [[likely]] {
      return gather_near<kPairs>(from, at);
    }
    return gather_near<kRowVariants>(opaque(from), at);
  }

  alignas(kCacheLine) std::uint8_t places[kMost][kLanes];
  std::uint64_t lines[kMost];  // in floats, from the window's start
};

// One or two, without a branch.
template <class T>
NULLSKIP_INLINE Floats load_steps(const T* values, int steps) {
  const __m512i bytes =
      _mm512_maskz_loadu_epi8(~std::uint64_t{0} >> (64 - steps * unstructured::kStepEntries * sizeof(T)), values);
  return load_vector(reinterpret_cast<const T*>(&bytes));
}

template <class T, int kPairs>
float row_product(const unstructured::Entries& weight, Cursor& cursor, Range columns, const float* staged) {
  using unstructured::kStepEntries;
  Turns turns;
  Floats totals[2] = {};
  Turns::Longs start = static_cast<std::uint64_t>(cursor.column + 1 - columns.first) - Turns::Longs{};
  const auto in_window = [&] { return static_cast<std::int64_t>(start[0]) < columns.count; };
  while (cursor.next < cursor.end && in_window()) {
    const T* values = reinterpret_cast<const T*>(weight.values()) + std::int64_t{cursor.next} * kStepEntries;
    const std::uint32_t* gaps = weight.gaps() + cursor.next;
    const int most = std::min(cursor.end - cursor.next, 2 * Turns::kMost);
    int steps = 0;
    for (; steps < most && in_window(); steps += kLanes) {
      prefetch<Cache::l1>(gaps + steps, kStreamAhead / 4);
      turns.locate(steps / 2, gaps + steps, most - steps, start);
    }
    steps = std::min(steps, most);
    cursor.next += steps;
    const int last = (steps - 1) / 2;
    for (int turn = 0; turn < last; ++turn, values += kLanes) {
      prefetch<Cache::l1>(values, 2 * kStreamAhead);
      const Floats sum = fma(load_vector(values), turns.inputs<kPairs>(turn, staged), totals[0]);
      totals[0] = totals[1];
      totals[1] = sum;
    }
    totals[0] = fma(load_steps(values, steps - 2 * last), turns.inputs<kPairs>(last, staged), totals[0]);
  }
  cursor.column = static_cast<std::int32_t>(static_cast<std::int64_t>(start[0]) + columns.first - 1);
  return sum_of_lanes(totals[0] + totals[1]);
}

}  // namespace nullskip::cpu::avx512
NULLSKIP_LEVEL_END
