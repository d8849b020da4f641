// Two layers in a row, for the adapter: y = second(first(x)).
//
// If both are in blocks and want int8 activations, and there are kernels for it, the first writes codes with
// GroupScales, and no pass over the hidden layer has to quantize it. Otherwise this is two calls of `linear`, with a
// hidden layer of `hidden_dtype`.
#pragma once

#include <cstddef>
#include <optional>

#include "api/linear.h"
#include "api/scratch.h"

namespace nullskip {

struct Mlp {
  MatrixView x = {};
  WeightView first = {};
  std::optional<MatrixView> first_bias;
  Activation activation = Activation::none;
  DType hidden_dtype = DType::float32;
  WeightView second = {};
  std::optional<MatrixView> second_bias;
  MutableMatrixView y = {};
};

class PlannedMlp {
 public:
  PlannedMlp(const Mlp& call, const Threads& threads, DenseProduct dense = nullptr);

  [[nodiscard]] bool uses_group_scales() const { return uses_group_scales_; }
  [[nodiscard]] std::size_t workspace_bytes() const;  // the hidden layer is part of it
  void run(const Context& context) const;

 private:
  struct Layers {
    Problem first;
    Problem second;
    Scratch hidden;
  };

  static Layers checked_layers(const Mlp& call, const Threads& threads, DenseProduct dense);
  [[nodiscard]] Layers placed(bool group_scales, std::byte* workspace = nullptr) const;
  [[nodiscard]] bool prefers_group_scales() const;
  void check_memory(const Context& context) const;

  Layers plain_;
  bool uses_group_scales_;
  Layers planned_;
  Launcher first_;
  Launcher second_;
};

}  // namespace nullskip
