// torch's own dense product, which the ops lend to the kernels that expand a weight.
#pragma once

#include "core/kernel.h"

namespace nullskip::torch {

// Null on the CPU, and where the loaded torch offers none.
DenseProduct dense_product(Device device);

// For the tuner to time, also on the CPU. It takes no bias, and a factor of 1.
DenseProduct plain_dense_product(Device device);

}  // namespace nullskip::torch
