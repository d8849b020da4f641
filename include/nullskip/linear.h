// y = activation(x_scale * (x @ Wᵀ) + bias) + residual, for x of [tokens, in] and y of [tokens, out].
//
// A weight in 2:4 or blocks can write an int8 or e4m3 y: the result over `out_scale`, rounded and saturated. If it has
// one of those types, it also takes an x of the same. int8 sums are exact; an int32 y gets them raw, with no epilogue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "nullskip/export.h"
#include "nullskip/types.h"
#include "nullskip/weight.h"

namespace nullskip {

enum class Activation : std::int32_t { none = 0, relu = 1, gelu = 2, gelu_tanh = 3, silu = 4 };

// Applied to the float32 sums, which are then rounded once.
struct Epilogue {
  std::optional<MatrixView> bias;  // [1, out]
  Activation activation = Activation::none;
  std::optional<MatrixView> residual;  // [tokens, out]; may be the same view as y
  std::optional<MatrixView> x_scale;   // [1, tokens], only with an 8-bit x; 1 if absent
  std::optional<float> out_scale;      // positive, only with an 8-bit y; 1 if absent
};

struct Linear {
  MatrixView x = {};
  WeightView weight = {};
  MutableMatrixView y = {};
  Epilogue epilogue = {};
};

// The kernel chosen for a call. The environment variable NULLSKIP_KERNEL forces one by name.
struct Plan {
  const char* kernel = nullptr;
  std::size_t workspace_bytes = 0;
};

// What the planner made of one kernel.
struct Candidate {
  const char* kernel = nullptr;
  const char* refusal = nullptr;  // null if the kernel can run the call
  double estimated_us = 0;
};

// `plan` and `explain` look at shapes, types, strides and alignment. They read no operand's memory.
NULLSKIP_API Plan plan(const Linear& call, const Context& context = {});
NULLSKIP_API std::vector<Candidate> explain(const Linear& call, const Context& context = {});

// Needs `plan(call, context).workspace_bytes` in the context. It neither allocates on a GPU nor waits for one, so a
// CUDA graph can hold it. The first call of a kind remembers its plan, and the first of all reads the tuning table.
NULLSKIP_API void linear(const Linear& call, const Context& context = {});

// Writes int8 or e4m3 `codes` of x's shape and float32 `scales` of [1, tokens], such that each token's largest
// magnitude gets the code 127 or 448. A token with a NaN or an infinity gets a scale that is not finite. Never
// allocates or waits.
NULLSKIP_API void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
                           const Context& context = {});

}  // namespace nullskip
