// The CPU backend, as the API layer sees it.
#pragma once

#include "core/block_jobs.h"
#include "core/gate.h"
#include "core/planner.h"
#include "formats/two_way.h"
#include "nullskip/info.h"

namespace nullskip::cpu {

KernelTable kernels();
BackendInfo describe();

// As nullskip::quantize, for at least one token.
void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context);

void run(const Gate& gate, const Context& context);

// The kernels for training. Only an index may be empty.
void run(const two_way::Problem& problem, const Context& context);
void run(const SampleBlocks& jobs, const Context& context);
void run(const MultiplyBlocks& jobs, const Context& context);
void run(const SoftmaxBlocks& call, const Context& context);
void run(const TransposedIndex& to, const Context& context);

}  // namespace nullskip::cpu
