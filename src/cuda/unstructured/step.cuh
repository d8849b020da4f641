// One step of a gapped row (formats/unstructured_layout.h) in a thread's registers.
#pragma once

#include <array>
#include <bit>

#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/global.cuh"
#include "formats/unstructured_layout.h"

namespace nullskip::cuda::unstructured {

using nullskip::unstructured::Bound;
using nullskip::unstructured::ends_row;
using nullskip::unstructured::Entries;
using nullskip::unstructured::gap_of;
using nullskip::unstructured::Geometry;
using nullskip::unstructured::kShareRuns;
using nullskip::unstructured::kStepEntries;
using nullskip::unstructured::RunStart;
using nullskip::unstructured::Share;

// The i-th value of type T in some words.
template <class T>
NULLSKIP_DEVICE float value_in(const u32* words, int i) {
  const u32 word = words[i * sizeof(T) / 4];
  if constexpr (sizeof(T) == 4) {
    return __uint_as_float(word);
  } else if constexpr (sizeof(T) == 2) {
    const float2 pair = ptx::widen_pair<T>(word);
    return i % 2 == 0 ? pair.x : pair.y;
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return ptx::widen_code(word, i % 4);
  } else {
    const float2 pair = ptx::widen_float8_pair(static_cast<std::uint16_t>(word >> i / 2 % 2 * 16));
    return i % 2 == 0 ? pair.x : pair.y;
  }
}

template <class W>
struct Step {
  static constexpr int kValueBytes = kStepEntries * sizeof(W);

  std::array<u32, kValueBytes / 4> words;
  u32 gaps;

  static NULLSKIP_DEVICE Step at(const std::byte* values, const u32* gaps, std::int64_t slot) {
    return {ptx::load_streaming<kValueBytes / 4>(values + slot * kValueBytes), ptx::load_streaming(gaps + slot)};
  }

  static NULLSKIP_DEVICE Step at(const Entries& weight, int slot) { return at(weight.values(), weight.gaps(), slot); }

  [[nodiscard]] NULLSKIP_DEVICE float value(int i) const { return value_in<W>(words.data(), i); }

  // Calls visit(i, place) for each entry, where a column is `stride` further than the one before, and returns the last
  // place. One instruction gives each: it adds up the first few of four gaps, scales them, and adds the base.
  template <class Visit>
  NULLSKIP_DEVICE u32 walk(u32 place, u32 stride, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kStepEntries; first += 4) {
      const u32 four = gaps >> nullskip::unstructured::gap_shift(first) & 0x0F0F0F0FU;
      const u32 base = place;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        place = __dp4a(four, stride * 0x01010101U >> (24 - 8 * i), base);
        visit(first + i, place);
      }
    }
    return place;
  }

  // The columns that it advances by.
  [[nodiscard]] NULLSKIP_DEVICE u32 span() const {
    return walk(0, 1, [](int /*i*/, u32 /*place*/) {});
  }
};

}  // namespace nullskip::cuda::unstructured
