// simd.h with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "core/scalar.h"
#include "cpu/simd/vectors.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::avx2 {

NULLSKIP_INLINE __m128i load_8_bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }

NULLSKIP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

NULLSKIP_INLINE Ints load_integers(const std::int8_t* from) {
  return bits_as<Ints>(_mm256_cvtepi8_epi32(load_8_bytes(from)));
}

NULLSKIP_INLINE Ints load_integers(const std::uint16_t* from) {
  return bits_as<Ints>(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
}

NULLSKIP_INLINE Floats load_vector(const Half* from) { return _mm256_cvtph_ps(load_bits<__m128i>(from)); }

// One shuffle of a broadcast, where widening and shifting would take two operations.
NULLSKIP_INLINE Floats load_vector(const BFloat16* from) {
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                                   -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
  return bits_as<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits<__m128i>(from)), to_high_halves));
}

// Shifted into a float16, a code is 2^-8 of its value. That leaves a copy of the sign in the exponent's top bit, which
// must be set only for a NaN: the one magnitude that carries into it.
NULLSKIP_INLINE Floats load_vector(const Float8* from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(from)), 7);
  const __m128i flip = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
  return _mm256_cvtph_ps(_mm_xor_si128(shifted, flip)) * 0x1p8F;
}

NULLSKIP_INLINE void store_vector(Half* to, Floats v) { store_bits(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

NULLSKIP_INLINE void store_low_halves(void* to, Words v) {
  const auto wide = bits_as<__m256i>(v);
  store_bits(to, _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

NULLSKIP_INLINE Floats load_four(const float* from) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
}

NULLSKIP_INLINE Floats pick(Floats four, Words places) { return _mm256_permutevar_ps(four, bits_as<__m256i>(places)); }

NULLSKIP_INLINE Floats pick(Floats four, int place) {
  switch (place) {
    case 0: return _mm256_permute_ps(four, 0x00);
    case 1: return _mm256_permute_ps(four, 0x55);
    case 2: return _mm256_permute_ps(four, 0xAA);
    default: return _mm256_permute_ps(four, 0xFF);
  }
}

// In a chain, each insertion loads its own value. vgatherdps is slower on most CPUs, and far slower under the microcode
// that mitigates Downfall.
NULLSKIP_INLINE Four four_of(float a, float b, float c, float d) {
  Four four = in_register(Four{a});
  four[1] = b;
  four = in_register(four);
  four[2] = c;
  four = in_register(four);
  four[3] = d;
  return four;
}

NULLSKIP_INLINE Floats joined(const Four* fours) { return _mm256_set_m128(fours[1], fours[0]); }

NULLSKIP_INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats quads[kLanes];  // in each half, one column of four rows
  NULLSKIP_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Floats low[] = {_mm256_unpacklo_ps(rows[i], rows[i + 1]), _mm256_unpacklo_ps(rows[i + 2], rows[i + 3])};
    const Floats high[] = {_mm256_unpackhi_ps(rows[i], rows[i + 1]), _mm256_unpackhi_ps(rows[i + 2], rows[i + 3])};
    quads[i] = _mm256_shuffle_ps(low[0], low[1], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
  }
  NULLSKIP_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// A word is two int16s. vpmaddubsw would take four codes, but its sums saturate.
inline constexpr int kWordCodes = 2;
inline constexpr std::uint32_t kZeroInputs = 0;

NULLSKIP_INLINE Words load_inputs(const std::int8_t* from) {
  return bits_as<Words>(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
}

NULLSKIP_INLINE Words fma(Words inputs, Words weights, Words sums) {
  return sums + bits_as<Words>(_mm256_madd_epi16(bits_as<__m256i>(inputs), bits_as<__m256i>(weights)));
}

}  // namespace nullskip::cpu::avx2
NULLSKIP_LEVEL_END
