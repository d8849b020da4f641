// Vectors from and to views of any type and strides.
#pragma once

#include <cstdint>

#include "cpu/simd/simd.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

// The element-by-element paths of the two functions below.
[[gnu::noinline]] inline Floats gather_vector(const MatrixView& view, std::int64_t row, std::int64_t col) {
  Floats v = {};
  for (int i = 0; i < kLanes && col + i < view.cols; ++i) v[i] = load(view, row, col + i);
  return v;
}

[[gnu::noinline]] inline void scatter_vector(const MutableMatrixView& view, std::int64_t row, std::int64_t col,
                                             Floats v) {
  for (int i = 0; i < kLanes && col + i < view.cols; ++i) store(view, row, col + i, v[i]);
}

// Some columns of one row. What lies outside the view reads as zero.
NULLSKIP_INLINE Floats load_vector(const MatrixView& view, std::int64_t row, std::int64_t col) {
  if (row >= view.rows) return Floats{};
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

// Of floats. Lanes past the view's last column are dropped.
NULLSKIP_INLINE void store_vector(const MutableMatrixView& view, std::int64_t row, std::int64_t col, Floats v) {
  if (view.col_stride != 1 || col + kLanes > view.cols) return scatter_vector(view, row, col, v);
  const std::int64_t at = row * view.row_stride + col;
  switch (view.dtype) {
    case DType::float16: return store_vector(static_cast<Half*>(view.data) + at, v);
    case DType::bfloat16: return store_vector(static_cast<BFloat16*>(view.data) + at, v);
    default: return store_vector(static_cast<float*>(view.data) + at, v);
  }
}

// Writes column i of a square block to `to + i * pitch`.
NULLSKIP_INLINE void store_transposed(Floats (&rows)[kLanes], float* to, std::int64_t pitch) {
  transpose(rows);
  NULLSKIP_UNROLL
  for (int i = 0; i < kLanes; ++i) store_vector(to + i * pitch, rows[i]);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
