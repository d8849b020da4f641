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

  template <int kPairs>
  [[nodiscard]] NULLSKIP_INLINE Floats inputs(std::int64_t turn) const {
    const __m512i at = _mm512_cvtepu8_epi32(load_bits<__m128i>(places[turn]));
    if (kPairs == kRowVariants || places[turn][kLanes - 1] < kPairs * kPairColumns) [[likely]] {
      return gather_near<kPairs>(lines[turn], at);
    }
    return gather_near<kRowVariants>(opaque(lines[turn]), at);
  }

  alignas(kCacheLine) std::uint8_t places[kMost][kLanes];  // from the line's start
  const float* lines[kMost];
};

// The first pass. A lane of Longs is a turn, and one of Words a step.
class Locator {
 public:
  // `column` is one past that of the entry before, and counts from `staged`.
  NULLSKIP_INLINE Locator(const float* staged, std::int64_t column)
      : next_(reinterpret_cast<std::uintptr_t>(staged + column) / sizeof(float) - Longs{}),
        nibbles_(in_register(all(0x0F0F0F0FU))),
        ones_(in_register(all(0x01010101U))),
        last_lane_(in_register(kLanes - 1 - Longs{})) {}

  [[nodiscard]] NULLSKIP_INLINE std::int64_t column(const float* staged) const {
    return static_cast<std::int64_t>(next_[0] - reinterpret_cast<std::uintptr_t>(staged) / sizeof(float));
  }

  // Fills a batch of turns from some steps, or from 16 if there are more.
  NULLSKIP_INLINE void locate(const std::uint32_t* gaps, std::int64_t steps, Turns& turns, int first) {
    static_assert(unstructured::gap_shift(1) == 8 && unstructured::gap_shift(4) == 4);
    const auto present = static_cast<__mmask16>((1U << std::min<std::int64_t>(steps, kLanes)) - 1);
    const auto words = bits_as<Words>(_mm512_maskz_loadu_epi32(present, gaps));

    // The running sums of each step's first four gaps and of its last four, a byte each.
    const Words low = (words & nibbles_) * ones_;
    const Words high = (words >> 4 & nibbles_) * ones_ + shuffled<0x07070707'03030303>(low);
    const Words of_first_step = shuffled<0x03030303'80808080>(high);
    const Longs spans = bits_as<Longs>(high + of_first_step) >> 56;

    auto ends = bits_as<__m512i>(spans);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 7);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 6);
    ends += _mm512_alignr_epi64(ends, __m512i{}, 4);
    const Longs starts = next_ + bits_as<Longs>(ends) - spans;
    next_ += bits_as<Longs>(_mm512_permutexvar_epi64(bits_as<__m512i>(last_lane_), ends));

    const Longs leads = starts & last_lane_;
    const Words offsets = shuffled<0>(bits_as<Words>(leads)) + of_first_step - ones_;
    const auto a = bits_as<__m512i>(low + offsets);
    const auto b = bits_as<__m512i>(high + offsets);
    constexpr Ints kDealt = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    store_bits(turns.places[first], _mm512_permutex2var_epi32(a, bits_as<__m512i>(kDealt), b));
    store_bits(turns.places[first + 4], _mm512_permutex2var_epi32(a, bits_as<__m512i>(kDealt + 8), b));
    store_bits(static_cast<void*>(turns.lines + first), (starts - leads) * sizeof(float));
  }

 private:
  using Longs [[gnu::vector_size(64)]] = std::uint64_t;

  // Each byte of kFrom names one of its turn's, or with 0x80 a zero.
  template <std::uint64_t kFrom>
  NULLSKIP_INLINE static Words shuffled(Words v) {
    constexpr Longs kPlaces = Longs{0, 8, 0, 8, 0, 8, 0, 8} * 0x0101010101010101 + kFrom;
    return bits_as<Words>(_mm512_shuffle_epi8(bits_as<__m512i>(v), bits_as<__m512i>(kPlaces)));
  }

  Longs next_;  // an address, in floats

  // GCC would build these anew for each batch.
  Words nibbles_;
  Words ones_;
  Longs last_lane_;
};

// One step or two, without a branch.
template <class T>
NULLSKIP_INLINE Floats load_steps(const T* values, int steps) {
  const std::uint64_t present = _bzhi_u64(~std::uint64_t{0}, steps * unstructured::kStepEntries * sizeof(T));
  const __m512i bytes = _mm512_maskz_loadu_epi8(present, values);
  return load_vector(reinterpret_cast<const T*>(&bytes));
}

template <class T, int kPairs>
float row_product(const unstructured::Entries& weight, Cursor& cursor, Range columns, const float* staged) {
  using unstructured::kStepEntries;
  constexpr bool kPrefetchesTurns = sizeof(T) > 1;  // a batch of codes is only two lines
  Turns turns;
  Floats total = {};
  Locator locator(staged, cursor.column + 1 - columns.first);
  const auto in_window = [&] { return locator.column(staged) < columns.count; };
  while (cursor.next < cursor.end && in_window()) {
    const T* values = reinterpret_cast<const T*>(weight.values()) + std::int64_t{cursor.next} * kStepEntries;
    const std::uint32_t* gaps = weight.gaps() + cursor.next;
    const int most = std::min(cursor.end - cursor.next, 2 * Turns::kMost);
    int steps = 0;
    for (; steps < most && in_window(); steps += kLanes) {
      prefetch<Cache::l1>(gaps + steps, kStreamAhead / 4);
      if (!kPrefetchesTurns) prefetch<Cache::l1>(values + steps * kStepEntries, 2 * kStreamAhead, kBatchTurns * kLanes);
      locator.locate(gaps + steps, most - steps, turns, steps / 2);
    }
    steps = std::min(steps, most);
    cursor.next += steps;
    const int last = (steps - 1) / 2;
    for (std::int64_t turn = 0; turn < last; ++turn, values += kLanes) {
      if (kPrefetchesTurns) prefetch<Cache::l1>(values, 2 * kStreamAhead);
      total = fma(load_vector(values), turns.inputs<kPairs>(turn), total);
    }
    total = fma(load_steps(values, steps - 2 * last), turns.inputs<kPairs>(last), total);
  }
  cursor.column = static_cast<std::int32_t>(locator.column(staged) + columns.first - 1);
  return sum_of_lanes(total);
}

}  // namespace nullskip::cpu::avx512
NULLSKIP_LEVEL_END
