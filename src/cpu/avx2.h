// What AVX2 kernels of every pattern share: vectors of 8 floats, read from and written to views of any type and
// strides.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "core/kernel.h"
#include "cpu/processor.h"
#include "cpu/tiling.h"
#include "cpu/vectorized.h"

#define NULLSKIP_AVX2_INLINE NULLSKIP_AVX2 [[gnu::always_inline]] inline

namespace nullskip::cpu::avx2 {

inline constexpr int kLanes = 8;

inline const char* supports(const Problem& /*problem*/) {
  return has_avx2() ? nullptr : "this CPU lacks AVX2, FMA or F16C";
}

// Applies an epilogue without scales to one token's sums, which are padded to whole vectors, and writes a y of floats.
NULLSKIP_AVX2 void finish(const Output& output, std::int64_t token, Range features, const float* sums);

NULLSKIP_AVX2_INLINE __m128i load_halves(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

NULLSKIP_AVX2_INLINE __m256 load_vector(const float* from) { return _mm256_loadu_ps(from); }

NULLSKIP_AVX2_INLINE __m256 load_vector(const Half* from) { return _mm256_cvtph_ps(load_halves(from)); }

NULLSKIP_AVX2_INLINE __m256 load_vector(const BFloat16* from) {
  // One shuffle of a broadcast, where widening and shifting would take two operations.
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                                   -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(from)), to_high_halves));
}

NULLSKIP_AVX2_INLINE __m128i load_bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }

NULLSKIP_AVX2_INLINE __m256 load_vector(const std::int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(from)));
}

// Shifted into a float16, a code is 2^-8 of its value. That leaves a copy of the sign in the exponent's top bit, which
// must be set only for a NaN: the one magnitude that carries into it.
NULLSKIP_AVX2_INLINE __m256 load_vector(const Float8* from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_bytes(from)), 7);
  const __m128i flip = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
  return _mm256_cvtph_ps(_mm_xor_si128(shifted, flip)) * _mm256_set1_ps(0x1p8F);
}

NULLSKIP_AVX2_INLINE void store_vector(float* to, __m256 v) { _mm256_storeu_ps(to, v); }

NULLSKIP_AVX2_INLINE void store_vector(Half* to, __m256 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

NULLSKIP_AVX2_INLINE void store_vector(BFloat16* to, __m256 v) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded =
      _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF)), 16);
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  const __m256i wide = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7FFF), is_nan);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

// The element-by-element paths of the two functions below, kept out of line.
NULLSKIP_AVX2 __m256 gather_vector(const MatrixView& view, std::int64_t row, std::int64_t col);
NULLSKIP_AVX2 void scatter_vector(const MutableMatrixView& view, std::int64_t row, std::int64_t col, __m256 v);

// Eight columns of one row. What lies outside the view reads as zero.
NULLSKIP_AVX2_INLINE __m256 load_vector(const MatrixView& view, std::int64_t row, std::int64_t col) {
  if (row >= view.rows) return _mm256_setzero_ps();
  if (view.col_stride != 1 || col + kLanes > view.cols) return gather_vector(view, row, col);
  const std::int64_t at = row * view.row_stride + col;
  switch (view.dtype) {
    case DType::float16: return load_vector(static_cast<const Half*>(view.data) + at);
    case DType::bfloat16: return load_vector(static_cast<const BFloat16*>(view.data) + at);
    case DType::int8: return load_vector(static_cast<const std::int8_t*>(view.data) + at);
    case DType::float8_e4m3fn: return load_vector(static_cast<const Float8*>(view.data) + at);
    default: return load_vector(static_cast<const float*>(view.data) + at);
  }
}

// Lanes past the view's last column are dropped.
NULLSKIP_AVX2_INLINE void store_vector(const MutableMatrixView& view, std::int64_t row, std::int64_t col, __m256 v) {
  if (view.col_stride != 1 || col + kLanes > view.cols) return scatter_vector(view, row, col, v);
  const std::int64_t at = row * view.row_stride + col;
  switch (view.dtype) {
    case DType::float16: return store_vector(static_cast<Half*>(view.data) + at, v);
    case DType::bfloat16: return store_vector(static_cast<BFloat16*>(view.data) + at, v);
    default: return store_vector(static_cast<float*>(view.data) + at, v);
  }
}

// Writes column i of an 8 x 8 block to `to + i * pitch`.
NULLSKIP_AVX2_INLINE void store_transposed(const __m256 (&rows)[kLanes], float* to, std::int64_t pitch) {
  __m256 quads[kLanes];  // in each half, one column of four rows
  for (int i = 0; i < kLanes; i += 4) {
    const __m256 low[] = {_mm256_unpacklo_ps(rows[i], rows[i + 1]), _mm256_unpacklo_ps(rows[i + 2], rows[i + 3])};
    const __m256 high[] = {_mm256_unpackhi_ps(rows[i], rows[i + 1]), _mm256_unpackhi_ps(rows[i + 2], rows[i + 3])};
    quads[i] = _mm256_shuffle_ps(low[0], low[1], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    store_vector(to + i * pitch, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
    store_vector(to + (i + 4) * pitch, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
  }
}

// Widens a block of x into [token][column], with zeros past x's edge up to `columns.count`, a multiple of 8.
NULLSKIP_AVX2 void stage(const MatrixView& x, Range tokens, Range columns, float* staged);

// The same into [column][token]. Here `tokens.count` is a multiple of 8 too.
NULLSKIP_AVX2 void stage_transposed(const MatrixView& x, Range tokens, Range columns, float* staged);

// cpu::finish for a whole tile whose sums are [feature][token], with the tokens padded to whole vectors.
NULLSKIP_AVX2 void finish_transposed(const Problem& problem, const Tile& tile);

}  // namespace nullskip::cpu::avx2
