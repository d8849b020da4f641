// core/epilogue.h on vectors. The activations are within a few units in the last place of its scalar ones.
#ifdef __x86_64__

#include <numbers>

#include "cpu/avx2.h"
#include "cpu/epilogue.h"

namespace nullskip::cpu::avx2 {
namespace {

NULLSKIP_AVX2_INLINE __m256 all(float value) { return _mm256_set1_ps(value); }

// The highest power comes first.
template <std::size_t kCount>
NULLSKIP_AVX2_INLINE __m256 polynomial(const float (&coefficients)[kCount], __m256 v) {
  __m256 result = all(coefficients[0]);
  for (std::size_t i = 1; i < kCount; ++i) result = _mm256_fmadd_ps(result, v, all(coefficients[i]));
  return result;
}

// exp(v) = 2^n * exp(r), for |r| <= ln(2) / 2. At the clamps 2^n is 0 and infinity, and a NaN counts as the lower one.
NULLSKIP_AVX2_INLINE __m256 exp(__m256 v) {
  constexpr float kMinimax[] = {0.00138131762F, 0.00836941507F, 0.041668456F, 0.166665152F, 0.49999994F, 1, 1};
  constexpr auto kLn2High = static_cast<float>(std::numbers::ln2);
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  v = _mm256_min_ps(_mm256_max_ps(v, all(-88)), all(89));
  const __m256 n = _mm256_round_ps(v * all(1 / kLn2High), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const __m256 r = _mm256_fnmadd_ps(n, all(kLn2Low), _mm256_fnmadd_ps(n, all(kLn2High), v));
  const __m256i power = _mm256_slli_epi32(_mm256_cvtps_epi32(n + all(127)), 23);
  return polynomial(kMinimax, r) * _mm256_castsi256_ps(power);
}

// The normal distribution's tail beyond a is exp(-a² / 2) times a smooth function of t = 1 / (1 + 9a / 32), fitted here
// to a relative error of 6e-8. Working from the tail keeps the result accurate for negative v, where 1 + erf cancels.
NULLSKIP_AVX2_INLINE __m256 gelu(__m256 v) {
  constexpr float kMinimax[] = {0.0215019565F, -0.0758384243F, 0.0538247302F, 0.0354362987F, 0.0442597009F,
                                0.0954662934F, 0.100583687F,   0.112584718F,  0.11218106F};
  const __m256 t = all(1) / _mm256_fmadd_ps(_mm256_andnot_ps(all(-0.0F), v), all(9.0F / 32), all(1));
  const __m256 tail = exp(all(-0.5F) * v * v) * (t * polynomial(kMinimax, t));
  return v * _mm256_blendv_ps(all(1) - tail, tail, v);
}

template <Activation kActivation>
NULLSKIP_AVX2_INLINE __m256 activate(__m256 v) {
  switch (kActivation) {
    case Activation::relu: return _mm256_max_ps(_mm256_setzero_ps(), v);  // in this order it keeps a NaN
    case Activation::gelu: return gelu(v);
    case Activation::gelu_tanh:
      return v / (all(1) + exp(v * _mm256_fmadd_ps(v * v, all(-kGeluCubic), all(-kGeluLinear))));
    case Activation::silu: return v / (all(1) + exp(-v));
    default: return v;
  }
}

template <Activation kActivation>
NULLSKIP_AVX2 void finish_with(const Output& output, std::int64_t token, Range features, const float* sums) {
  const MutableMatrixView y = output.y;  // copies, which the stores cannot alias
  const MatrixView bias = output.bias;
  const MatrixView residual = output.residual;
  for (std::int64_t feature = features.first; feature < features.end(); feature += kLanes, sums += kLanes) {
    __m256 v = load_vector(sums);
    if (bias.data != nullptr) v += load_vector(bias, 0, feature);
    v = activate<kActivation>(v);
    if (residual.data != nullptr) v += load_vector(residual, token, feature);
    store_vector(y, token, feature, v);
  }
}

}  // namespace

NULLSKIP_AVX2 void finish(const Output& output, std::int64_t token, Range features, const float* sums) {
  switch (output.activation) {
    case Activation::none: return finish_with<Activation::none>(output, token, features, sums);
    case Activation::relu: return finish_with<Activation::relu>(output, token, features, sums);
    case Activation::gelu: return finish_with<Activation::gelu>(output, token, features, sums);
    case Activation::gelu_tanh: return finish_with<Activation::gelu_tanh>(output, token, features, sums);
    case Activation::silu: return finish_with<Activation::silu>(output, token, features, sums);
  }
}

NULLSKIP_AVX2 void finish_transposed(const Problem& problem, const Tile& tile) {
  constexpr std::int64_t kRun = 256;  // features that one token finishes at a time
  const std::int64_t pitch = round_up<std::int64_t>(tile.tokens.count, kLanes);
  alignas(__m256) float runs[kLanes][kRun];
  for (std::int64_t first = 0; first < tile.features.count; first += kRun) {
    const Range features = tile.features.part(tile.features.first + first, kRun);
    for (std::int64_t token = 0; token < tile.tokens.count; token += kLanes) {
      for (std::int64_t feature = 0; feature < features.count; feature += kLanes) {
        __m256 block[kLanes];
        for (int i = 0; i < kLanes; ++i) block[i] = load_vector(tile.sums + (first + feature + i) * pitch + token);
        store_transposed(block, &runs[0][feature], kRun);
      }
      for (int i = 0; i < kLanes && token + i < tile.tokens.count; ++i) {
        cpu::finish(problem, tile.tokens.first + token + i, features, runs[i]);
      }
    }
  }
}

}  // namespace nullskip::cpu::avx2

#endif
