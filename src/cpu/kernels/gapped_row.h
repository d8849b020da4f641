// A gapped row times one token. A vector's lanes are a step's entries.
//
// One multiplication turns four gaps into their running sums, and the inputs at those are fetched with a load each.
#pragma once

#include <cstdint>

#include "cpu/simd/simd.h"
#include "cpu/unstructured_cursor.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

inline constexpr std::int64_t kRowReach = kReach;  // the columns past a window that must be staged
inline constexpr std::int64_t kRowSpare = 0;       // and those that are only loaded
inline constexpr int kRowVariants = 1;

inline int row_variant(const Problem& /*problem*/) { return 1; }

inline double entry_cycles(const Problem& /*problem*/) { return 1.4; }

// Goes on from the cursor to the end of the window `columns`, whose inputs start at `staged`.
template <class T, int kVariant>
float row_product(const unstructured::Entries& weight, Cursor& cursor, Range columns, const float* staged) {
  using unstructured::kStepEntries;
  constexpr int kVectors = kStepEntries / kLanes;
  const T* values = reinterpret_cast<const T*>(weight.values()) + std::int64_t{cursor.next} * kStepEntries;
  const std::uint32_t* gaps = weight.gaps() + cursor.next;
  const std::uint32_t* const last = weight.gaps() + cursor.end;
  const float* x = staged + (cursor.column + 1 - columns.first);  // one past the column before
  Floats totals[kVectors] = {};
  for (; gaps < last && x < staged + columns.count; ++gaps, values += kStepEntries) {
    prefetch<Cache::l1>(values, 2 * kStreamAhead);
    const float* inputs[kVectors][kLanes];
    NULLSKIP_UNROLL
    for (int first = 0; first < kStepEntries; first += 4) {
      const std::uint32_t sums = (*gaps >> unstructured::gap_shift(first) & 0x0F0F0F0FU) * 0x01010101U;
      NULLSKIP_UNROLL
      for (int i = 0; i < 4; ++i) inputs[first / kLanes][first % kLanes + i] = x + (sums >> 8 * i & 0xFFU) - 1;
      x += sums >> 24;
    }
    NULLSKIP_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] = fma(load_vector(values + v * kLanes), gather(inputs[v]), totals[v]);
  }
  cursor.next = static_cast<std::int32_t>(gaps - weight.gaps());
  cursor.column = static_cast<std::int32_t>(x - staged + columns.first - 1);
  return sum_of_lanes(kVectors == 1 ? totals[0] : totals[0] + totals[kVectors - 1]);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
