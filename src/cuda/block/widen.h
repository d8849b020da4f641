// An 8-bit weight for a 16-bit x. wgmma reads its operands as they lie, so prefill first widens the codes into the
// workspace. Both 16-bit types hold them exactly, and the scales are still applied by the epilogue.
#pragma once

#include <cstddef>

#include "core/kernel.h"

namespace nullskip::cuda::block {

// Zero for any other problem.
std::size_t widened_bytes(const Problem& problem);

// Writes the weight's cells in x's type.
void widen(const Problem& problem, std::byte* to, const Context& context);

}  // namespace nullskip::cuda::block
