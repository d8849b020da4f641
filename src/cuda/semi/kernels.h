// The GPU's 2:4 rows of the kernel table. A tile is named features x tokens.
#pragma once

#include <array>

#include "core/kernel.h"

namespace nullskip::cuda::semi {

extern const Kernel kStream;
extern const std::array<Kernel, 11> kDecode;
extern const Kernel kPrefill256x192;
extern const Kernel kPrefill128x256;
extern const std::array<Kernel, 4> kSm80Decode;
extern const std::array<Kernel, 2> kSm80Prefill;
extern const Kernel kPlainDecode;
extern const Kernel kPlainPrefill;

}  // namespace nullskip::cuda::semi
