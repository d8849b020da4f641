// One row of a packed weight of any pattern and layout, which lies in host memory.
#pragma once

#include <cstdint>
#include <vector>

#include "nullskip/weight.h"

namespace nullskip {

// With its zeros. Codes come unscaled.
std::vector<float> dense_row(const WeightView& weight, std::int64_t row);

}  // namespace nullskip
