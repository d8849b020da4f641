// All that kernels know of a level. Beyond vectors.h, each level's header gives:
//
//   fma(a, b, c)             a * b + c
//   load_vector(T*)          kLanes values of any float type, as Floats
//   load_integers(T*)        kLanes of int8 or uint16, as Ints
//   store_vector(Half*, v)   rounded to nearest
//   store_low_halves(to, v)  of Words that are under 2^16
//   pick(load_four(x), p)    in each lane, the one of four floats that its two lowest bits in p name; p may be an int
//   transpose(rows)          of kLanes vectors, in place
//   four_of(a, b, c, d)      a Four, and joined(Four*) Floats of those; only with up to 8 lanes
//
// Those of x86 also multiply int8, in words of kWordCodes codes:
//
//   load_inputs(codes)       kLanes words of x, in which zeros become kZeroInputs
//   fma(inputs, weights, c)  c plus each word's dot product, modulo 2^32
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cpu/simd/level.h"
#include "cpu/tiling.h"

#ifdef NULLSKIP_AVX512
#include "cpu/simd/avx512.h"
#elif defined(NULLSKIP_AVX2)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

NULLSKIP_INLINE Floats load_vector(const std::int8_t* from) { return to_floats(load_integers(from)); }

NULLSKIP_INLINE void store_vector(BFloat16* to, Floats v) { store_low_halves(to, to_bfloat16(v)); }

// Narrower values are repeated first, and then widened.
template <class T>
NULLSKIP_INLINE Floats load_four(const T* from) {
  using Bits = std::conditional_t<sizeof(T) == 1, std::uint32_t, std::uint64_t>;
  using Repeated [[gnu::vector_size(kLanes * sizeof(T))]] = Bits;
  const Repeated repeated = load_bits<Bits>(from) - Repeated{};
  return load_vector(reinterpret_cast<const T*>(&repeated));
}

// What is needed much later goes only to L2, and so leaves L1 to x.
enum class Cache : std::uint8_t { l1 = 3, l2 = 2 };

// In bytes, for a weight that streams from memory. The hardware's prefetcher stops at the end of each page.
inline constexpr std::int64_t kStreamAhead = 2048;

// The bytes may lie past the weight's end, where a prefetch does nothing. Unless it is inlined early, GCC takes this
// function for one without effects and drops its calls.
template <Cache kInto>
NULLSKIP_INLINE void prefetch(const void* base, std::int64_t offset, std::int64_t bytes = 1) {
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(base) + offset;
  for (std::int64_t i = 0; i < bytes; i += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): as a pointer, it may not leave the weight
    __builtin_prefetch(reinterpret_cast<const void*>(first + i), 0, static_cast<int>(kInto));
  }
}

// Hides how a value came about. An address then takes one register: with two, Intel's cores issue a multiply-add from
// memory as two operations.
template <class T>
NULLSKIP_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// total += a * b, in total's own register. Left to itself, GCC moves a long loop's totals from one register to another.
NULLSKIP_INLINE void add_product(Floats& total, Floats a, Floats b) {
#if defined(NULLSKIP_PORTABLE) || defined(__clang__)
  total = fma(a, b, total);
#else
  asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "vm"(b));
#endif
}

// Two bits or four of `bits`, from `first` on, times a pitch in bytes. If that is a power of two, it is one rotation
// and one mask.
template <std::uint64_t kMask, std::uint64_t kPitchBytes>
NULLSKIP_INLINE std::uint64_t scaled_bits(std::uint64_t bits, int first) {
  constexpr int kShift = std::countr_zero(kPitchBytes);
  return opaque(std::rotl(bits, kShift - first) & kMask << kShift) * (kPitchBytes >> kShift);
}

NULLSKIP_INLINE const float* after_bytes(const float* from, std::uint64_t bytes) {
  return opaque(reinterpret_cast<const float*>(reinterpret_cast<const char*>(from) + bytes));
}

// Calls body(std::integral_constant<int, count>), for a count from 1 to kMost.
template <int kMost, class Body>
NULLSKIP_INLINE void with_count(std::int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
