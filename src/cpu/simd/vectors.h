// A level's vectors. They are the compiler's own, so operators and `?:` work on their lanes.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/simd/level.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Four [[gnu::vector_size(16)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;

// std::bit_cast is not compiled for the level, so it may not take a vector.
template <class To, class From>
NULLSKIP_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector>
NULLSKIP_INLINE Vector load_bits(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
NULLSKIP_INLINE void store_bits(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

// Keeps the compiler from loading or building a vector anew.
template <class Vector>
NULLSKIP_INLINE Vector in_register(Vector v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

NULLSKIP_INLINE Floats load_vector(const float* from) { return load_bits<Floats>(from); }
NULLSKIP_INLINE void store_vector(float* to, Floats v) { store_bits(to, v); }

// Subtracting +0 changes no value, not even -0, so it compiles to a broadcast alone.
NULLSKIP_INLINE Floats all(float value) { return value - Floats{}; }
NULLSKIP_INLINE Words all(std::uint32_t value) { return value - Words{}; }

NULLSKIP_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// In a tree, so that few additions wait for each other.
NULLSKIP_INLINE float sum_of_lanes(Floats v) {
  Four quarters[kLanes / 4];
  store_bits(quarters, v);
  NULLSKIP_UNROLL
  for (int i = kLanes / 4 - 1; i > 0; --i) quarters[(i - 1) / 2] += quarters[i];
  return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

// In the low halves. It rounds as from_float does.
NULLSKIP_INLINE Words to_bfloat16(Floats v) {
  const auto bits = bits_as<Words>(v);
  return bits_as<Ints>(bits & 0x7FFFFFFFU) > 0x7F800000 ? all(0x7FFFU) : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
