// The scalar product of an unstructured weight, which defines what its kernels compute.
#pragma once

#include "core/kernel.h"

namespace nullskip::unstructured {

extern const Kernel kReference;

}  // namespace nullskip::unstructured
