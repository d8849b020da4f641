// simd.h with AVX-512 and VNNI.
#pragma once

// GCC 12 takes the undefined operands within its own intrinsics for faults.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "core/scalar.h"
#include "cpu/simd/vectors.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::avx512 {

NULLSKIP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

NULLSKIP_INLINE Ints load_integers(const std::int8_t* from) {
  return bits_as<Ints>(_mm512_cvtepi8_epi32(load_bits<__m128i>(from)));
}

NULLSKIP_INLINE Ints load_integers(const std::uint16_t* from) {
  return bits_as<Ints>(_mm512_cvtepu16_epi32(load_bits<__m256i>(from)));
}

NULLSKIP_INLINE Floats load_vector(const Half* from) { return _mm512_cvtph_ps(load_bits<__m256i>(from)); }

NULLSKIP_INLINE Floats load_vector(const BFloat16* from) {
  return bits_as<Floats>(bits_as<Words>(load_integers(reinterpret_cast<const std::uint16_t*>(from))) << 16);
}

// As in avx2.h.
NULLSKIP_INLINE Floats load_vector(const Float8* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)), 7);
  const __m256i flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
  return _mm512_cvtph_ps(_mm256_xor_si256(shifted, flip)) * 0x1p8F;
}

NULLSKIP_INLINE void store_vector(Half* to, Floats v) {
  store_bits(to, _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT));
}

NULLSKIP_INLINE void store_low_halves(void* to, Words v) { store_bits(to, _mm512_cvtepi32_epi16(bits_as<__m512i>(v))); }

NULLSKIP_INLINE Floats load_four(const float* from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }

NULLSKIP_INLINE Floats pick(Floats four, Words places) { return _mm512_permutevar_ps(four, bits_as<__m512i>(places)); }

NULLSKIP_INLINE Floats pick(Floats four, int place) {
  switch (place) {
    case 0: return _mm512_permute_ps(four, 0x00);
    case 1: return _mm512_permute_ps(four, 0x55);
    case 2: return _mm512_permute_ps(four, 0xAA);
    default: return _mm512_permute_ps(four, 0xFF);
  }
}

// Four times over, it deals out the lanes of both halves of the rows in turn.
NULLSKIP_INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr Ints kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  NULLSKIP_UNROLL
  for (int round = 0; round < 4; ++round) {
    Floats dealt[kLanes];
    NULLSKIP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      dealt[i] = _mm512_permutex2var_ps(rows[i / 2], bits_as<__m512i>(kLow + i % 2 * 8), rows[i / 2 + 8]);
    }
    NULLSKIP_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = dealt[i];
  }
}

// A word is four codes. vpdpbusd takes the inputs as unsigned, so they are held with 128 added.
inline constexpr int kWordCodes = 4;
inline constexpr std::uint32_t kZeroInputs = 0x80808080;

NULLSKIP_INLINE Words load_inputs(const std::int8_t* from) { return load_bits<Words>(from) ^ kZeroInputs; }

// As an intrinsic, GCC copies the sums to another register before each of these, and then spills them.
NULLSKIP_INLINE Words fma(Words inputs, Words weights, Words sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  return sums;
}

}  // namespace nullskip::cpu::avx512
NULLSKIP_LEVEL_END
