// The activations of core/epilogue.h on vectors. They are within a few units in the last place of the scalar ones.
#pragma once

#include <cstddef>
#include <numbers>

#include "core/epilogue.h"
#include "cpu/simd/simd.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

// The highest power comes first.
template <std::size_t kCount>
NULLSKIP_INLINE Floats polynomial(const float (&coefficients)[kCount], Floats v) {
  Floats result = all(coefficients[0]);
  NULLSKIP_UNROLL
  for (std::size_t i = 1; i < kCount; ++i) result = fma(result, v, all(coefficients[i]));
  return result;
}

// exp(v) = 2^n * exp(r), for |r| <= ln(2) / 2. At the clamps 2^n is 0 and infinity, and a NaN counts as the lower one.
NULLSKIP_INLINE Floats exp(Floats v) {
  constexpr float kMinimax[] = {0.00138131762F, 0.00836941507F, 0.041668456F, 0.166665152F, 0.49999994F, 1, 1};
  constexpr float kLn2High = 355.0F / 512;  // so short that its products with n are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  constexpr float kRounder = 0x1.8p23F + 127;  // next to it, a float's last bits are the exponent of 2^n
  v = v > -88.0F ? v : all(-88.0F);
  v = v < 89.0F ? v : all(89.0F);
  const Floats rounded = fma(v, all(std::numbers::log2e_v<float>), all(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fma(n, all(-kLn2Low), fma(n, all(-kLn2High), v));
  return polynomial(kMinimax, r) * bits_as<Floats>(bits_as<Words>(rounded) << 23);
}

// The normal distribution's tail beyond a is exp(-a² / 2) times a smooth function of t = 1 / (1 + 9a / 32), fitted here
// to a relative error of 6e-8. Working from the tail keeps the result accurate for negative v, where 1 + erf cancels.
NULLSKIP_INLINE Floats gelu(Floats v) {
  constexpr float kMinimax[] = {0.0215019565F, -0.0758384243F, 0.0538247302F, 0.0354362987F, 0.0442597009F,
                                0.0954662934F, 0.100583687F,   0.112584718F,  0.11218106F};
  const Floats t = 1.0F / fma(bits_as<Floats>(bits_as<Words>(v) & 0x7FFFFFFFU), all(9.0F / 32), all(1.0F));
  const Floats tail = exp(-0.5F * v * v) * (t * polynomial(kMinimax, t));
  return v * (v < 0.0F ? tail : 1.0F - tail);
}

template <Activation kActivation>
NULLSKIP_INLINE Floats activate(Floats v) {
  switch (kActivation) {
    case Activation::relu: return v < 0.0F ? Floats{} : v;  // keeps a NaN
    case Activation::gelu: return gelu(v);
    case Activation::gelu_tanh: return v / (1.0F + exp(v * fma(v * v, all(-kGeluCubic), all(-kGeluLinear))));
    case Activation::silu: return v / (1.0F + exp(-v));
    default: return v;
  }
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
