// Times the kernels that could run a layer, and has later calls of its kind take the quickest. See docs/tuning.md.
#pragma once

#include <cstdint>

#include "nullskip/export.h"
#include "nullskip/types.h"
#include "nullskip/weight.h"

namespace nullskip {

struct Tuning {
  const char* kernel = nullptr;
  const char* second_kernel = nullptr;  // only of a double
  double us = 0;                        // of a whole call
  double untuned_us = 0;                // the same with the planner's own choice
  std::int32_t wrong = 0;               // how many candidates were left out for a wrong result
  bool saved = false;                   // whether other processes will find the result too
};

// For `tokens` tokens of x and y in the float type `dtype`. It ignores the context's workspace. Unlike `linear`, it
// allocates and waits, and refuses a stream that is being captured.
NULLSKIP_API Tuning tune(const WeightView& weight, DType dtype, std::int64_t tokens, const Context& context = {});

// The same for a double, whose fields are as in DoubleLinear.
NULLSKIP_API Tuning tune(const WeightView& first, const WeightView& second, std::int32_t shift, DType dtype,
                         std::int64_t tokens, const Context& context = {});

}  // namespace nullskip
