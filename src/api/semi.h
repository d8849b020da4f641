// The steps of each conversion of a 2:4 weight. The callers have checked the arguments.
#pragma once

#include "api/runner.h"
#include "formats/semi.h"

namespace nullskip::semi {

void pack(const Runner& run, const DenseSource& source, const MutableWeightView& to);

// Refuses a weight that is malformed, or whose values `dtype` cannot hold.
void validate(const Runner& run, const char* operation, const WeightView& weight, DType dtype);

// It checks no values, so they must be validated before they are quantized.
void repack(const Runner& run, const WeightView& from, const MutableWeightView& to);

}  // namespace nullskip::semi
