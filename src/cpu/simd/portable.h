// simd.h for any CPU: four lanes, which the compiler maps to NEON or SSE2.
#pragma once

#include <cstdint>

#include "core/scalar.h"
#include "cpu/simd/vectors.h"

namespace nullskip::cpu::portable {

NULLSKIP_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

template <class T>
NULLSKIP_INLINE Ints load_integers(const T* from) {
  using Narrow [[gnu::vector_size(sizeof(T) * kLanes)]] = T;
  return __builtin_convertvector(load_bits<Narrow>(from), Ints);
}

// For a float of fewer bits, whose magnitude `shift` moves into a float32's. Its subnormals are taken apart, since a
// CPU may be slow with those of float32, or be set to flush them.
NULLSKIP_INLINE Floats widen_magnitude(Ints magnitude, int shift, int bias, int first_special, float least) {
  const Ints normal = (magnitude << shift) + ((127 - bias) << 23);
  const Ints bits = magnitude >= first_special ? normal | 0x7F800000 : normal;
  return magnitude < 1 << (23 - shift) ? to_floats(magnitude) * least : bits_as<Floats>(bits);
}

NULLSKIP_INLINE Floats load_vector(const Half* from) {
  const Ints bits = load_integers(reinterpret_cast<const std::int16_t*>(from));
  return bits_as<Floats>(bits_as<Ints>(widen_magnitude(bits & 0x7FFF, 13, 15, 0x7C00, 0x1p-24F)) | (bits & INT32_MIN));
}

NULLSKIP_INLINE Floats load_vector(const Float8* from) {
  const Ints bits = load_integers(reinterpret_cast<const std::int8_t*>(from));
  return bits_as<Floats>(bits_as<Ints>(widen_magnitude(bits & 0x7F, 20, 7, 0x7F, 0x1p-9F)) | (bits & INT32_MIN));
}

NULLSKIP_INLINE Floats load_vector(const BFloat16* from) {
  return bits_as<Floats>(bits_as<Words>(load_integers(reinterpret_cast<const std::uint16_t*>(from))) << 16);
}

NULLSKIP_INLINE void store_vector(Half* to, Floats v) {
  for (int i = 0; i < kLanes; ++i) to[i] = from_float<Half>(v[i]);
}

NULLSKIP_INLINE void store_low_halves(void* to, Words v) {
  using Narrow [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;
  store_bits(to, __builtin_convertvector(v, Narrow));
}

NULLSKIP_INLINE Floats load_four(const float* from) { return load_vector(from); }

NULLSKIP_INLINE Floats pick(Floats four, Words places) {
  const Ints odd = bits_as<Ints>(places << 31) < 0;
  return bits_as<Ints>(places << 30) < 0 ? (odd ? all(four[3]) : all(four[2])) : (odd ? all(four[1]) : all(four[0]));
}

NULLSKIP_INLINE Floats pick(Floats four, int place) { return all(four[place]); }

NULLSKIP_INLINE Four four_of(float a, float b, float c, float d) { return Four{a, b, c, d}; }

NULLSKIP_INLINE Floats joined(const Four* fours) { return *fours; }

NULLSKIP_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];  // NOLINT(readability-isolate-declaration)
  NULLSKIP_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = Floats{a[i], b[i], c[i], d[i]};
}

}  // namespace nullskip::cpu::portable
