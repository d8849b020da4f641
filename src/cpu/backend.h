// The CPU backend, as the API layer sees it.
#pragma once

#include "core/planner.h"
#include "nullskip/info.h"

namespace nullskip::cpu {

KernelTable kernels();
BackendInfo describe();

// As nullskip::quantize, for at least one token.
void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context);

}  // namespace nullskip::cpu
