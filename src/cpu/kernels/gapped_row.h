// A gapped row times one token. A vector's lanes are a step's entries, whose inputs are fetched with a load each.
//
// The scalar work of finding those sets the pace. So a first pass turns the gaps of many steps into their running sums,
// a byte each, and the second only picks the bytes apart. With AVX2, a step takes under eight cycles of a Zen 3 core.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/simd/simd.h"
#include "cpu/unstructured_cursor.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

inline constexpr std::int64_t kRowReach = 2 * kReach;  // the columns past a window that a pair of steps can read
inline constexpr std::int64_t kRowSpare = 0;           // and those that are only loaded
inline constexpr int kRowVariants = 1;
inline constexpr int kBatchSteps = 256;
inline constexpr int kStepVectors = unstructured::kStepEntries / kLanes;

inline int row_variant(const Problem& /*problem*/) { return 1; }

inline double entry_cycles(const Problem& /*problem*/) { return 1.1; }

// Of one step or a vector of them. A step's first four sums go to `sums`, and its last four kBatchSteps words further.
template <class Steps>
NULLSKIP_INLINE void sum_gaps(const std::uint32_t* gaps, Steps ones, std::uint32_t* sums) {
  static_assert(unstructured::gap_shift(1) == 8 && unstructured::gap_shift(4) == 4);
  const auto words = load_bits<Steps>(gaps);
  const Steps first = (words & 0x0F0F0F0FU) * ones;
  store_bits(sums, first);
  store_bits(sums + kBatchSteps, ((words >> 4 & 0x0F0F0F0FU) + (first >> 24)) * ones);
}

// The first pass. It may read on past `steps`, up to `readable`, so only the weight's last steps go one at a time.
NULLSKIP_INLINE void sum_batch(const std::uint32_t* gaps, int steps, std::int64_t readable, std::uint32_t* sums) {
  constexpr std::uint32_t kOnes = 0x01010101;
  const Words ones = kLevel == Level::avx2 ? in_register(all(kOnes)) : all(kOnes);  // or GCC would shift and add
  int step = 0;
  for (const std::int64_t end = std::min<std::int64_t>(steps, readable - kLanes + 1); step < end; step += kLanes) {
    prefetch<Cache::l1>(gaps + step, kStreamAhead);
    sum_gaps(gaps + step, ones, sums + step);
  }
  for (; step < steps; ++step) sum_gaps(gaps + step, kOnes, sums + step);
}

// `x` is one past the column of the entry before, and so is the result for the next step. Unless the values are opaque,
// GCC spends an instruction more on each address.
template <class T>
NULLSKIP_INLINE const float* add_step(Floats (&totals)[kStepVectors], const T* values, const std::uint32_t* sums,
                                      const float* x) {
  Four inputs[2];
  std::ptrdiff_t last = 0;
  NULLSKIP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto bytes = opaque<std::ptrdiff_t>(sums[half * kBatchSteps]);
    const std::ptrdiff_t first = opaque(bytes & 0xFF);
    const std::ptrdiff_t second = opaque(bytes >> 8 & 0xFF);
    const std::ptrdiff_t upper = opaque(bytes >> 16);
    const std::ptrdiff_t third = opaque(upper & 0xFF);
    last = opaque(upper >> 8);
    inputs[half] = four_of(x[first - 1], x[second - 1], x[third - 1], x[last - 1]);
  }
  NULLSKIP_UNROLL
  for (int v = 0; v < kStepVectors; ++v)
    totals[v] = fma(load_vector(values + v * kLanes), joined(inputs + v), totals[v]);
  return opaque(x + opaque(last));
}

// Goes on from the cursor to the end of the window `columns`, whose inputs start at `staged`.
template <class T, int kVariant>
float row_product(const unstructured::Entries& weight, Cursor& cursor, Range columns, const float* staged) {
  using unstructured::kStepEntries;
  alignas(kCacheLine) std::uint32_t batch[2 * kBatchSteps];
  const float* x = staged + (cursor.column + 1 - columns.first);
  const float* const end = staged + columns.count;
  Floats totals[kStepVectors] = {};
  while (cursor.next < cursor.end && x < end) {
    const T* values = reinterpret_cast<const T*>(weight.values()) + std::int64_t{cursor.next} * kStepEntries;
    const int steps = std::min(cursor.end - cursor.next, kBatchSteps);
    sum_batch(weight.gaps() + cursor.next, steps, weight.geometry().steps() - cursor.next, batch);
    const std::uint32_t* sums = batch;
    const std::uint32_t* const last = batch + steps - 1;
    for (; sums < last; sums += 2, values += 2 * kStepEntries) {
      if (x >= end) break;
      prefetch<Cache::l1>(values, 2 * kStreamAhead);
      x = add_step(totals, values, sums, x);
      x = add_step(totals, values + kStepEntries, sums + 1, x);
    }
    if (sums == last && x < end) x = add_step(totals, values, sums++, x);
    cursor.next += static_cast<std::int32_t>(sums - batch);
  }
  cursor.column = static_cast<std::int32_t>(x - staged + columns.first - 1);
  return sum_of_lanes(kStepVectors == 1 ? totals[0] : totals[0] + totals[kStepVectors - 1]);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
