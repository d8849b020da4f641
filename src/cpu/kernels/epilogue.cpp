// Output::finish as a few passes over a token's sums, each of which runs on vectors.
#include "cpu/kernels/epilogue.h"

#include <bit>

#include "cpu/kernels/activation.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/views.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

void scale(const Problem& problem, std::int64_t token, Range features, float* sums) {
  const Output& output = problem.output;
  if (has_integer_sums(problem)) {
    for (std::int64_t i = 0; i < features.count; i += kLanes)
      store_vector(sums + i, to_floats(load_bits<Ints>(sums + i)));
  }
  if (const float factor = output.sum_factor; factor != 1) {
    for (std::int64_t i = 0; i < features.count; ++i) sums[i] *= factor;
  }
  if (output.row_scales == nullptr) return;
  const float x_scale = output.x_scale.data == nullptr ? 1 : load(output.x_scale, token, 0);
  const float* row_scales = output.row_scales + features.first;
  for (std::int64_t i = 0; i < features.count; ++i) sums[i] = sums[i] * x_scale * row_scales[i];
}

// For an output of one token in floats, without scales.
template <Activation kActivation>
void finish_with(const Output& output, const float* sums) {
  const MutableMatrixView y = output.y;  // copies, which the stores cannot alias
  const MatrixView bias = output.bias;
  const MatrixView residual = output.residual;
  for (std::int64_t feature = 0; feature < y.cols; feature += kLanes) {
    Floats v = load_vector(sums + feature);
    if (bias.data != nullptr) v += load_vector(bias, 0, feature);
    v = activate<kActivation>(v);
    if (residual.data != nullptr) v += load_vector(residual, 0, feature);
    store_vector(y, 0, feature, v);
  }
}

void finish_floats(const Output& output, const float* sums) {
  switch (output.activation) {
    case Activation::none: return finish_with<Activation::none>(output, sums);
    case Activation::relu: return finish_with<Activation::relu>(output, sums);
    case Activation::gelu: return finish_with<Activation::gelu>(output, sums);
    case Activation::gelu_tanh: return finish_with<Activation::gelu_tanh>(output, sums);
    case Activation::silu: return finish_with<Activation::silu>(output, sums);
  }
}

void write_groups(const Problem& problem, std::int64_t token, Range features, const float* values) {
  for (std::int64_t first = features.first; first < features.end(); first += kScaleGroup, values += kScaleGroup) {
    const Range group = features.part(first, kScaleGroup);
    const float scale = quantize_row({values, DType::float32, 1, group.count}, window(problem.output.y, token, group));
    store(problem.group_scales.y, token, first / kScaleGroup, scale);
  }
}

// It overwrites the sums, which are padded to whole vectors.
void finish_token(const Problem& problem, std::int64_t token, Range features, float* sums) {
  const Output& output = problem.output;
  if (output.y.dtype == DType::int32) {
    for (std::int64_t i = 0; i < features.count; ++i) {
      output.finish(token, features.first + i, std::bit_cast<std::int32_t>(sums[i]));
    }
    return;
  }
  scale(problem, token, features, sums);
  const MutableMatrixView y = window(output.y, token, features);
  const MutableMatrixView in_place{sums, DType::float32, 1, features.count};
  finish_floats({is_float(y.dtype) ? y : in_place, window(output.bias, 0, features),
                 window(output.residual, token, features), output.activation},
                sums);
  if (problem.group_scales.y.data != nullptr) {
    write_groups(problem, token, features, sums);
  } else if (!is_float(y.dtype)) {
    write_codes(in_place, output.y_factor, y);
  }
}

}  // namespace

void finish(const Problem& problem, const Tile& tile) {
  for (std::int64_t token = 0; token < tile.tokens.count; ++token) {
    finish_token(problem, tile.tokens.first + token, tile.features, tile.sums + token * feature_pitch(tile));
  }
}

void finish_transposed(const Problem& problem, const Tile& tile) {
  constexpr std::int64_t kRun = 256;  // features that one token finishes at a time
  const std::int64_t pitch = token_pitch(tile);
  alignas(kCacheLine) float runs[kLanes][kRun];
  for (std::int64_t first = 0; first < tile.features.count; first += kRun) {
    const Range features = tile.features.part(tile.features.first + first, kRun);
    for (std::int64_t token = 0; token < tile.tokens.count; token += kLanes) {
      for (std::int64_t feature = 0; feature < features.count; feature += kLanes) {
        Floats block[kLanes];
        NULLSKIP_UNROLL
        for (int i = 0; i < kLanes; ++i) block[i] = load_vector(tile.sums + (first + feature + i) * pitch + token);
        store_transposed(block, &runs[0][feature], kRun);
      }
      for (int i = 0; i < kLanes && token + i < tile.tokens.count; ++i) {
        finish_token(problem, tile.tokens.first + token + i, features, runs[i]);
      }
    }
  }
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
