// The general epilogue: any type, strides and alignment of y and the residual.
//
// Sums cross shared memory in 32 bits, a row a token, which turns them token-major and lets a cluster add up its
// partial sums. Each thread then owns two adjacent features, and finishes them for a batch of tokens at a time.
#pragma once

#include <bit>

#include "core/epilogue.h"
#include "cuda/activation.cuh"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/tile.cuh"

namespace nullskip::cuda {

template <class Sum>
using PairOf = std::conditional_t<std::is_same_v<Sum, float>, float2, int2>;

template <class Tile>
struct SumRows {
  static constexpr int kRowBytes = (Tile::kFeatures + 4) * 4;  // the padding spreads a warp's stores over all banks
  static constexpr int kRowThreads = Tile::kFeatures / 2;
  static constexpr int kRowsPerPass = Tile::kThreads / kRowThreads;

  u32 memory;

  // Writes Count of the tile's tokens, from `first` on, to rows 0 to Count - 1.
  template <int Count, class Sums>
  NULLSKIP_DEVICE void write(const Sums& sums, int first, int group) const {
    const u32 mine = memory + Tile::first_token() * kRowBytes +
                     (group * Tile::kGroupBands * kBandFeatures + Tile::first_feature()) * 4;
#pragma unroll
    for (int band = 0; band < Tile::kGroupBands; ++band) {
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        ptx::store_word(mine + Tile::token_offset(i) * kRowBytes + (band * kBandFeatures + Tile::feature_offset(i)) * 4,
                        std::bit_cast<u32>(sums[band][first / 2 + i]));
      }
    }
  }

  // The first row that this thread finishes, and the first of its two features.
  static NULLSKIP_DEVICE int my_row() { return thread_index() / kRowThreads; }
  static NULLSKIP_DEVICE int my_feature() { return thread_index() % kRowThreads * 2; }

  [[nodiscard]] NULLSKIP_DEVICE u32 my_pair(int row) const { return memory + row * kRowBytes + my_feature() * 4; }
};

// The tokens first, first + step, ... that lie before `end`.
struct TokenBatch {
  int first;
  int step;
  int end;

  [[nodiscard]] NULLSKIP_DEVICE int operator[](int i) const { return first + i * step; }
  [[nodiscard]] NULLSKIP_DEVICE bool has(int i) const { return i * step < end - first; }
};

// Takes a feature's bias and scale off the path from the last product to the first store. Loading them instead would
// delay the first weights.
NULLSKIP_DEVICE void prefetch_terms(const Output& output, int feature) {
  if (feature >= output.y.cols) return;
  if (output.row_scales != nullptr) ptx::prefetch_line_to_l1(output.row_scales + feature);
  const MatrixView& bias = output.bias;
  if (bias.data == nullptr) return;
  ptx::prefetch_line_to_l1(static_cast<const std::byte*>(bias.data) + feature * bias.col_stride * size_of(bias.dtype));
}

// Each stage is a pass over the batch, so that there is one branch a stage, and a stage's loads overlap.
class PairFinisher {
 public:
  NULLSKIP_DEVICE PairFinisher(const Output& output, int feature)
      : output_(output), feature_(feature), count_(min(2, static_cast<int>(output.y.cols) - feature)) {
    if (count_ <= 0) return;
    const int second = feature + count_ - 1;
    if (output.row_scales != nullptr) scale_ = {output.row_scales[feature], output.row_scales[second]};
    if (output.bias.data != nullptr) bias_ = {load(output.bias, 0, feature), load(output.bias, 0, second)};
  }

  // Takes a token's scale off the path from the last product to the first store.
  NULLSKIP_DEVICE void prefetch(int token) const {
    if (output_.x_scale.data != nullptr && token < output_.y.rows) ptx::prefetch_line_to_l1(x_scale(token));
  }

  template <int Batch>
  NULLSKIP_DEVICE void operator()(const TokenBatch& tokens, const int2 (&sums)[Batch]) const {
    if (count_ <= 0) return;
    if (output_.y.dtype == DType::int32) {
      return write_singles<std::int32_t>(tokens, sums, [](int sum) { return sum; });
    }
    float2 values[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) values[i] = {static_cast<float>(sums[i].x), static_cast<float>(sums[i].y)};
    (*this)(tokens, values);
  }

  template <int Batch>
  NULLSKIP_DEVICE void operator()(const TokenBatch& tokens, float2 (&sums)[Batch]) const {
    if (count_ <= 0) return;
    if (output_.x_scale.data != nullptr) scale_tokens(tokens, sums);
#pragma unroll
    for (float2& sum : sums) sum = {fmaf(sum.x, scale_.x, bias_.x), fmaf(sum.y, scale_.y, bias_.y)};
    with_activation(output_.activation, [&](auto function) {
#pragma unroll
      for (float2& sum : sums) sum = {function(sum.x), function(sum.y)};
    });
    if (output_.residual.data != nullptr) {
      with_float_type(output_.residual.dtype,
                      [&]<class Element>(Element /*type*/) { add_residual<Element>(tokens, sums); });
    }
    if (has_aligned_pairs()) {
      return with_16_bit_type(output_.y.dtype, [&]<class T>(T /*type*/) { write_pairs<T>(tokens, sums); });
    }
    with_value_type(output_.y.dtype, [&]<class Element>(Element /*type*/) {
      write_singles<Element>(tokens, sums, [&](float sum) { return rounded<Element>(sum); });
    });
  }

 private:
  [[nodiscard]] NULLSKIP_DEVICE const float* x_scale(int token) const {
    return static_cast<const float*>(output_.x_scale.data) + token * output_.x_scale.row_stride;
  }

  template <int Batch>
  NULLSKIP_DEVICE void scale_tokens(const TokenBatch& tokens, float2 (&sums)[Batch]) const {
    float scales[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) scales[i] = tokens.has(i) ? *x_scale(tokens[i]) : 0;
#pragma unroll
    for (int i = 0; i < Batch; ++i) sums[i] = {sums[i].x * scales[i], sums[i].y * scales[i]};
  }

  template <class Element>
  [[nodiscard]] NULLSKIP_DEVICE Element rounded(float value) const {
    if constexpr (sizeof(Element) == 1) {
      return std::bit_cast<Element>(static_cast<std::uint8_t>(ptx::round_codes<Element>(value * output_.y_factor, 0)));
    } else {
      return from_float<Element>(value);
    }
  }

  // Calls body(i, pointer to this thread's first feature) for each token of the batch.
  template <class Element, int Batch, class View, class Body>
  NULLSKIP_DEVICE void for_each_row(const View& view, const TokenBatch& tokens, Body body) const {
    Element* row = static_cast<Element*>(view.data) + tokens.first * view.row_stride + feature_ * view.col_stride;
#pragma unroll
    for (int i = 0; i < Batch; ++i, row += tokens.step * view.row_stride) {
      if (tokens.has(i)) body(i, row);
    }
  }

  template <class Element, int Batch>
  NULLSKIP_DEVICE void add_residual(const TokenBatch& tokens, float2 (&sums)[Batch]) const {
    const std::int64_t second = (count_ - 1) * output_.residual.col_stride;
    Element loaded[Batch][2] = {};
    for_each_row<const Element, Batch>(output_.residual, tokens, [&](int i, const Element* row) {
      loaded[i][0] = row[0];
      loaded[i][1] = row[second];
    });
#pragma unroll
    for (int i = 0; i < Batch; ++i) sums[i] = {sums[i].x + to_float(loaded[i][0]), sums[i].y + to_float(loaded[i][1])};
  }

  [[nodiscard]] NULLSKIP_DEVICE bool has_aligned_pairs() const {
    const MutableMatrixView& y = output_.y;
    return size_of(y.dtype) == 2 && count_ == 2 && y.col_stride == 1 && y.row_stride % 2 == 0 &&
           reinterpret_cast<std::uintptr_t>(y.data) % 4 == 0;
  }

  template <class T, int Batch>
  NULLSKIP_DEVICE void write_pairs(const TokenBatch& tokens, const float2 (&sums)[Batch]) const {
    for_each_row<T, Batch>(output_.y, tokens, [&](int i, T* row) {
      *reinterpret_cast<u32*>(row) = ptx::round_pair<T>(sums[i].x, sums[i].y);
    });
  }

  template <class Element, class Pair, int Batch, class Convert>
  NULLSKIP_DEVICE void write_singles(const TokenBatch& tokens, const Pair (&sums)[Batch], Convert convert) const {
    for_each_row<Element, Batch>(output_.y, tokens, [&](int i, Element* row) {
      row[0] = convert(sums[i].x);
      if (count_ == 2) row[output_.y.col_stride] = convert(sums[i].y);
    });
  }

  const Output& output_;
  int feature_;
  int count_;  // how many of the two features lie within y
  float2 scale_{1, 1};
  float2 bias_{};
};

}  // namespace nullskip::cuda
