// 8-bit quantization on a CPU: of whole tokens, and the two loops that an epilogue shares with that.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/quantize.h"
#include "cpu/vectorized.h"

namespace nullskip::cpu {

// As nullskip::quantize, for at least one token.
void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context);

// A stride is an integer, or the constant that with_stride gives.
template <class T>
Quantizer quantizer_for(const T* values, auto stride, std::int64_t count, DType dtype) {
  std::uint32_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(to_float(values[i * stride])));
  return Quantizer(largest, dtype);
}

template <class Code, class T>
void write_codes_as(const T* values, auto stride, float factor, const MutableMatrixView& codes) {
  with_stride(codes.col_stride, [=, to = static_cast<Code*>(codes.data), count = codes.cols](auto step) {
    for (std::int64_t i = 0; i < count; ++i) to[i * step] = from_float<Code>(to_float(values[i * stride]) * factor);
  });
}

// Fills the one row of `codes`.
template <class T>
void write_codes(const T* values, auto stride, float factor, const MutableMatrixView& codes) {
  if (codes.dtype == DType::int8) return write_codes_as<std::int8_t>(values, stride, factor, codes);
  write_codes_as<Float8>(values, stride, factor, codes);
}

}  // namespace nullskip::cpu
