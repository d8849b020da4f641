// The CUDA backend, as the API layer sees it. This header needs no CUDA toolkit; absent.cpp implements it without one.
#pragma once

#include <cstddef>

#include "core/block_jobs.h"
#include "core/gate.h"
#include "core/planner.h"
#include "formats/bsr.h"
#include "formats/sweep.h"
#include "formats/two_way.h"
#include "nullskip/info.h"

namespace nullskip::cuda {

KernelTable kernels();
BackendInfo describe();

// Refuses a device that does not exist, or that this build cannot run on.
void check_device(const char* operation, int device);

// Its name, capability and multiprocessors. `device` has passed check_device.
const char* hardware_name(int device);

// Makes a device current for a scope. It restores the thread's context, not its device, since choosing a device
// that the caller never used would create a context there.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  [[maybe_unused]] bool switched_ = false;  // a build without CUDA uses neither
  [[maybe_unused]] void* previous_context_ = nullptr;
};

void release(std::byte* data, int device) noexcept;

// The rest act on the current device.
std::byte* allocate(std::size_t bytes);
void wait(void* stream);
void clear(void* data, std::size_t bytes, void* stream);
void copy(void* to, const void* from, std::size_t bytes, void* stream);  // within the device
void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream);

// As nullskip::quantize, for at least one token.
void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context);

// Writes an unstructured weight out as a dense matrix, unscaled, if its kernel can write that type with those strides.
bool try_to_expand(const WeightView& weight, const MutableMatrixView& to, const Context& context);

// Whether Hopper's own kernel takes it.
bool is_tuned(const SampleBlocks& jobs);

void run(const Gate& gate, const Context& context);

// The kernels for training. Only an index may be empty.
void run(const two_way::Problem& problem, const Context& context);
void run(const SampleBlocks& jobs, const Context& context);
void run(const MultiplyBlocks& jobs, const Context& context);
void run(const SoftmaxBlocks& call, const Context& context);
void run(const TransposedIndex& to, const Context& context);

void run(const bsr::Adoption& call, const Context& context);

// A sweep that checks keeps its Fault in the workspace, and waits for the stream.
template <class Sweep>
Fault run(const Sweep& sweep, const Context& context);

}  // namespace nullskip::cuda
