// The GPU's block rows of the kernel table. A tile is named features x tokens.
#pragma once

#include <array>

#include "core/kernel.h"

namespace nullskip::cuda::block {

extern const std::array<Kernel, 4> kDecode;
extern const std::array<Kernel, 3> kSm80Decode;
extern const std::array<Kernel, 5> kPrefill;
extern const std::array<Kernel, 2> kSm80Prefill;
extern const std::array<Kernel, 2> kPlain;

}  // namespace nullskip::cuda::block
