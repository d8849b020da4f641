// The epilogue for sums whose rows are tokens, in every type and with every scale. It finishes a part (part_box.cuh) at
// a time. Each stage is a pass over the part, so that there is at most one branch a stage (recipe.cuh).
#pragma once

#include <array>

#include "core/kernel.h"
#include "cuda/activation.cuh"
#include "cuda/part_reader.cuh"
#include "cuda/part_writer.cuh"
#include "cuda/recipe.cuh"

namespace nullskip::cuda {

// The scales and biases of a part's features as float32, in shared memory. Those that a lane needs side by side, of
// features f, f + 1, f + 8 and f + 9, are one vector.
struct FeatureTerms {
  u32 address;

  static constexpr int kScales = 0;
  static constexpr int kBiases = kPartSide * sizeof(float);
  static constexpr int kBytes = 2 * kBiases;

  // Called by one whole warp. Both are times `factor`. Features beyond y get results of zero.
  NULLSKIP_DEVICE void fill(const Output& output, float factor, int first_feature) const {
    float scale[] = {1, 1};
    float bias[] = {0, 0};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = first_feature + 2 * lane_index() + i;
      if (feature < output.y.cols && output.row_scales != nullptr) scale[i] = output.row_scales[feature];
      if (feature < output.y.cols && output.bias.data != nullptr) bias[i] = load(output.bias, 0, feature);
    }
    ptx::store_pair(of(2 * lane_index()) + kScales, {scale[0] * factor, scale[1] * factor});
    ptx::store_pair(of(2 * lane_index()) + kBiases, {bias[0] * factor, bias[1] * factor});
  }

  // The terms of a thread's values i to i + 7. Value j has the one at `in_vector(j)`.
  [[nodiscard]] NULLSKIP_DEVICE std::array<float, 4> of_values(int field, u32 lane, int i) const {
    return std::bit_cast<std::array<float, 4>>(ptx::load_vector(of(PartSum(i).column) + lane % 4 * 16 + field));
  }

  static constexpr int in_vector(int i) { return i / 4 % 2 * 2 + i % 2; }

 private:
  [[nodiscard]] NULLSKIP_DEVICE u32 of(u32 feature) const {
    return address + sizeof(float) * (feature / 16 * 16 + feature % 8 / 2 * 4 + feature / 8 % 2 * 2 + feature % 2);
  }
};

struct PartOutput {
  PartTarget y;
  PartSource residual;
  Output output;
  MutableMatrixView group_scales;
  Recipe recipe;

  explicit PartOutput(const Problem& problem)
      : y(problem.output.y),
        residual(problem.output.residual),
        output(problem.output),
        group_scales(problem.group_scales.y),
        recipe(problem) {}

  [[nodiscard]] constexpr float terms_factor() const { return recipe.factor_in_terms ? output.y_factor : 1; }
};

// Each warpgroup has its own, and calls it with all of its threads. X is x's type.
template <class X>
class PartEpilogue {
  static_assert(kScaleGroup == kPartSide);

 public:
  static constexpr bool kCodes = sizeof(X) == 1;

  // Only a residual that is_boxed() needs `residual_boxes`.
  NULLSKIP_DEVICE PartEpilogue(const PartOutput& out, u32 boxes, u32 residual_boxes, int warp)
      : out_(out), writer_(boxes, warp), reader_(residual_boxes, warp) {}

  [[nodiscard]] NULLSKIP_DEVICE bool can_prefetch() const { return out_.residual.route != Route::by_hand; }
  NULLSKIP_DEVICE void prefetch(Corner corner) const { reader_.prefetch(out_.residual, corner); }

  // Loading the features' scales takes long, and a float x seldom has any. So there they are a pass before.
  template <int Count, class Terms>
  NULLSKIP_DEVICE void scale(float (&sums)[Count], Terms terms) const {
    if (out_.output.row_scales == nullptr) return;
    const int lane = fresh_lane_index();
#pragma unroll
    for (int i = 0; i < Count; i += 8) {
      if (i % kPartSums == 0) __syncwarp();  // or ptxas loads every part's terms at once, and spills
      const auto scales = terms(i / kPartSums).of_values(FeatureTerms::kScales, lane, i % kPartSums);
#pragma unroll
      for (int j = i; j < i + 8; ++j) sums[j] *= scales[FeatureTerms::in_vector(j)];
    }
  }

  // The first half of finishing a part. `token_scales` is the address of its 64, which go with codes that have no
  // group scales.
  template <class Sum, class AnyRecipe>
  NULLSKIP_DEVICE void begin(float (&values)[kPartSums], const Sum* sums, FeatureTerms terms, u32 token_scales,
                             const AnyRecipe& recipe) const {
    const int lane = fresh_lane_index();
    if constexpr (std::is_floating_point_v<Sum> && !std::is_same_v<X, Float8>) {
      apply_terms(values, terms, lane, [&](int i) { return sums[i]; });
    } else if (std::is_integral_v<Sum> && recipe.dtype == DType::int32) {
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) values[i] = std::bit_cast<float>(sums[i]);
    } else {
      const u32 mine = token_scales + 4 * (writer_.first_row() + lane / 4);
      const float scales[] = {ptx::load_float(mine), ptx::load_float(mine + 4 * 8)};
      apply_terms(values, terms, lane, [&](int i) { return ptx::float_here(sums[i]) * scales[PartSum(i).half]; });
    }
  }

  // The second half.
  template <class AnyRecipe>
  NULLSKIP_DEVICE void finish(float (&values)[kPartSums], Corner corner, const AnyRecipe& recipe) const {
    with_activation(recipe.activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
    if (recipe.has_residual) reader_.add(out_.residual, corner, values);
    if (size_of(recipe.dtype) == 1) return write_codes(values, corner, recipe);
    with_float_type(recipe.dtype, [&]<class T>(T /*type*/) { writer_.write<T>(out_.y, recipe.route, corner, values); });
  }

 private:
  template <class SumAt>
  static NULLSKIP_DEVICE void apply_terms(float (&values)[kPartSums], FeatureTerms terms, int lane, SumAt sum_at) {
#pragma unroll
    for (int i = 0; i < kPartSums; i += 8) {
      if (std::is_integral_v<X> && i == kPartSums / 2) __syncwarp();  // as in `scale`
      const auto scales = kCodes ? terms.of_values(FeatureTerms::kScales, lane, i) : std::array{1.0F, 1.0F, 1.0F, 1.0F};
      const auto biases = terms.of_values(FeatureTerms::kBiases, lane, i);
#pragma unroll
      for (int j = i; j < i + 8; ++j) {
        values[j] = fmaf(sum_at(j), scales[FeatureTerms::in_vector(j)], biases[FeatureTerms::in_vector(j)]);
      }
    }
  }

  // Four lanes share a thread's two tokens. The even ones find the group scale of the first, and the odd ones the
  // other. Both scale and factor are within two ulps of a Quantizer's, whose divisions would branch.
  template <class AnyRecipe>
  NULLSKIP_DEVICE void write_codes(float (&values)[kPartSums], Corner corner, const AnyRecipe& recipe) const {
    const int lane = static_cast<int>(corner.lane());
    const bool odd = lane % 2 != 0;
    float2 factors{out_.output.y_factor, out_.output.y_factor};
    float scale = 0;
    if (recipe.has_group_scales) {
      scale = ptx::max_or_nan(largest_magnitude(values, odd), Quantizer::kLeast) * (1 / Quantizer::kLargestCode);
      const float mine = ptx::reciprocal(scale);
      const float other = __shfl_xor_sync(~0U, mine, 1);
      factors = odd ? float2{other, mine} : float2{mine, other};
    }
    if (!recipe.factor_in_terms) {
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) values[i] *= PartSum(i).half == 0 ? factors.x : factors.y;
    }
    writer_.write_codes(out_.y, recipe.dtype, recipe.route, corner, values);

    // This comes last, since the fence before the box's store would wait for it.
    const MutableMatrixView& scales = out_.group_scales;
    const int token = corner.row + writer_.first_row() + (odd ? 8 : 0) + lane / 4;
    if (recipe.has_group_scales && lane % 4 < 2 && token < scales.rows) {
      static_cast<float*>(scales.data)[corner.column / kScaleGroup * scales.col_stride + token] = scale;
    }
  }

  static NULLSKIP_DEVICE float largest_magnitude(const float (&values)[kPartSums], bool odd) {
    float largest[] = {0, 0};
#pragma unroll
    for (int i = 0; i < kPartSums; ++i) {
      largest[PartSum(i).half] = ptx::max_or_nan(largest[PartSum(i).half], fabsf(values[i]));
    }
    const float of_two =
        ptx::max_or_nan(odd ? largest[1] : largest[0], __shfl_xor_sync(~0U, odd ? largest[0] : largest[1], 1));
    return ptx::max_or_nan(of_two, __shfl_xor_sync(~0U, of_two, 2));
  }

  const PartOutput& out_;
  PartWriter writer_;
  PartReader reader_;
};

}  // namespace nullskip::cuda
