// The types that every tensor-core kernel takes, whatever its pattern and GPU.
#pragma once

#include "core/kernel.h"

namespace nullskip::cuda {

inline const char* supports_tensor_cores(const Problem& problem) {
  const DType weight = problem.weight.format.dtype;
  if (weight == DType::float32) return "it needs a weight of 16 or 8 bits";
  if (problem.x.dtype != weight && (size_of(weight) != 1 || size_of(problem.x.dtype) != 2)) {
    return "it needs x in the weight's type, or in 16 bits for an 8-bit weight";
  }
  if (problem.tokens() == 0 || problem.out() == 0 || problem.in() == 0) return "it needs sizes above zero";
  return nullptr;
}

}  // namespace nullskip::cuda
