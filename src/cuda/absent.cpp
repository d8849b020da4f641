// The CUDA backend of a build without CUDA. check_device refuses every call before it reaches the rest.
#include "core/message.h"
#include "cuda/backend.h"
#include "cuda/stopwatch.h"
#include "formats/block.h"
#include "formats/block_fill.h"
#include "formats/block_survey.h"
#include "formats/finish.h"
#include "formats/semi.h"
#include "formats/unstructured.h"
#include "formats/unstructured_checks.h"
#include "formats/unstructured_prune.h"
#include "formats/values.h"

namespace nullskip::cuda {
namespace {

constexpr const char* kReason = "this build has no CUDA kernels; install nullskip again with nvcc on the PATH";

[[noreturn]] void refuse() { fail(Status::unsupported, "cuda", kReason); }

}  // namespace

KernelTable kernels() { return {}; }
BackendInfo describe() { return {false, "", kReason}; }

void check_device(const char* operation, int /*device*/) { fail(Status::unsupported, operation, kReason); }
const char* hardware_name(int /*device*/) { refuse(); }

DeviceGuard::DeviceGuard(int /*device*/) { refuse(); }
DeviceGuard::~DeviceGuard() {}  // NOLINT(modernize-use-equals-default): trivial only in this build

std::byte* allocate(std::size_t /*bytes*/) { refuse(); }
void release(std::byte* /*data*/, int /*device*/) noexcept {}
void wait(void* /*stream*/) { refuse(); }
void clear(void* /*data*/, std::size_t /*bytes*/, void* /*stream*/) { refuse(); }
void copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, void* /*stream*/) { refuse(); }
void copy_and_wait(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, void* /*stream*/) { refuse(); }

void quantize(const MatrixView& /*x*/, const MutableMatrixView& /*codes*/, const MutableMatrixView& /*scales*/,
              const Context& /*context*/) {
  refuse();
}

void run(const Gate& /*gate*/, const Context& /*context*/) { refuse(); }

bool try_to_expand(const WeightView& /*weight*/, const MutableMatrixView& /*to*/, const Context& /*context*/) {
  refuse();
}

bool is_tuned(const SampleBlocks& /*jobs*/) { refuse(); }
void run(const two_way::Problem& /*problem*/, const Context& /*context*/) { refuse(); }
void run(const SampleBlocks& /*jobs*/, const Context& /*context*/) { refuse(); }
void run(const MultiplyBlocks& /*jobs*/, const Context& /*context*/) { refuse(); }
void run(const SoftmaxBlocks& /*call*/, const Context& /*context*/) { refuse(); }
void run(const TransposedIndex& /*to*/, const Context& /*context*/) { refuse(); }
void run(const bsr::Adoption& /*call*/, const Context& /*context*/) { refuse(); }

bool is_capturing(void* /*stream*/) { refuse(); }
Graph capture(void* /*stream*/, const std::function<void(void*)>& /*work*/) { refuse(); }
std::vector<double> replay_us(std::span<const Graph> /*graphs*/, void* /*stream*/) { refuse(); }

template <class Sweep>
Fault run(const Sweep& /*sweep*/, const Context& /*context*/) {
  refuse();
}

#include "cuda/sweeps.inc"

}  // namespace nullskip::cuda
