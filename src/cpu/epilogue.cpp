// Output::finish as a few passes over a token's sums, each of which runs on vectors.
#include "cpu/epilogue.h"

#include <bit>
#include <span>

#include "cpu/quantize.h"
#include "cpu/vectorized.h"

#ifdef __x86_64__
#include "cpu/avx2.h"
#endif

namespace nullskip::cpu {
namespace {

void scale(const Problem& problem, std::int64_t token, std::int64_t first, std::span<float> sums) {
  const Output& output = problem.output;
  if (has_integer_sums(problem)) {
    for (float& sum : sums) sum = static_cast<float>(std::bit_cast<std::int32_t>(sum));
  }
  if (const float factor = output.sum_factor; factor != 1) {
    for (float& sum : sums) sum *= factor;
  }
  if (output.row_scales == nullptr) return;
  const float x_scale = output.x_scale.data == nullptr ? 1 : load(output.x_scale, token, 0);
  const float* row_scales = output.row_scales + first;
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * x_scale * row_scales[i];
}

// For an output of one token in floats, without scales.
void finish_floats(const Output& output, const float* sums) {
#ifdef __x86_64__
  if (has_avx2()) return avx2::finish(output, 0, {0, output.y.cols}, sums);
#endif
  for (std::int64_t i = 0; i < output.y.cols; ++i) output.finish(0, i, sums[i]);
}

void write_groups(const Problem& problem, std::int64_t token, Range features, const float* values) {
  for (std::int64_t first = features.first; first < features.end(); first += kScaleGroup, values += kScaleGroup) {
    const Range group = features.part(first, kScaleGroup);
    const Quantizer quantizer = quantizer_for(values, kContiguous, group.count, DType::int8);
    store(problem.group_scales.y, token, first / kScaleGroup, quantizer.scale());
    write_codes(values, kContiguous, quantizer.factor(), window(problem.output.y, token, group));
  }
}

}  // namespace

void finish(const Problem& problem, std::int64_t token, Range features, float* sums) {
  const Output& output = problem.output;
  if (output.y.dtype == DType::int32) {
    for (std::int64_t i = 0; i < features.count; ++i) {
      output.finish(token, features.first + i, std::bit_cast<std::int32_t>(sums[i]));
    }
    return;
  }
  run_vectorized([&] { scale(problem, token, features.first, std::span(sums, features.count)); });

  const MutableMatrixView y = window(output.y, token, features);
  const MutableMatrixView in_place{sums, DType::float32, 1, features.count};
  finish_floats({is_float(y.dtype) ? y : in_place, window(output.bias, 0, features),
                 window(output.residual, token, features), output.activation},
                sums);
  if (problem.group_scales.y.data != nullptr) {
    run_vectorized([&] { write_groups(problem, token, features, sums); });
  } else if (!is_float(y.dtype)) {
    run_vectorized([&] { write_codes(sums, kContiguous, output.y_factor, y); });
  }
}

}  // namespace nullskip::cpu
