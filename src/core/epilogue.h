// The definition of the epilogue, one element at a time. Tuned epilogues are tested against it.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/scalar.h"
#include "nullskip/linear.h"

namespace nullskip {

inline constexpr float kInverseSqrt2 = 0.70710678118654752F;

// gelu_tanh(v) = v / (1 + exp(-v * (kGeluLinear + kGeluCubic * v²))), since 1 + tanh(u) = 2 / (1 + exp(-2u)).
inline constexpr float kGeluLinear = 1.59576912160573071F;  // 2 * sqrt(2 / pi)
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

NULLSKIP_HOST_DEVICE float activate(Activation activation, float v) {
  switch (activation) {
    case Activation::relu: return v < 0.0F ? 0.0F : v;  // keeps a NaN
    case Activation::gelu: return 0.5F * v * erfcf(-v * kInverseSqrt2);
    case Activation::gelu_tanh: return v / (1.0F + expf(-v * (kGeluLinear + kGeluCubic * v * v)));
    case Activation::silu: return v / (1.0F + expf(-v));
    default: return v;
  }
}

// Where sums go, and what happens to them on the way. Plain data, so that a GPU kernel can take it by value.
// An absent term has null data.
struct Output {
  MutableMatrixView y;
  MatrixView bias;
  MatrixView residual;
  Activation activation;
  const float* row_scales = nullptr;  // an 8-bit weight's, one a feature
  MatrixView x_scale = {};            // [tokens, 1]
  float y_factor = 1;                 // for an 8-bit y: one over its scale
  float sum_factor = 1;               // a power of two; only for kernels that take it

  // The result, before it takes y's type.
  [[nodiscard]] NULLSKIP_HOST_DEVICE float value(std::int64_t token, std::int64_t feature, float sum) const {
    sum *= sum_factor;
    if (x_scale.data != nullptr) sum *= load(x_scale, token, 0);
    if (row_scales != nullptr) sum *= row_scales[feature];
    if (bias.data != nullptr) sum += load(bias, 0, feature);
    sum = activate(activation, sum);
    return residual.data == nullptr ? sum : sum + load(residual, token, feature);
  }

  NULLSKIP_HOST_DEVICE void finish(std::int64_t token, std::int64_t feature, float sum) const {
    store(y, token, feature, value(token, feature, sum) * y_factor);
  }

  NULLSKIP_HOST_DEVICE void finish(std::int64_t token, std::int64_t feature, std::int32_t sum) const {
    if (y.dtype != DType::int32) return finish(token, feature, static_cast<float>(sum));
    static_cast<std::int32_t*>(y.data)[token * y.row_stride + feature * y.col_stride] = sum;
  }
};

}  // namespace nullskip
