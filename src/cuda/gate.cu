// The kernel of a Gate. Any library's would take as long. But this one starts while the layers before it end, and lets
// the layer after it start early too.
#include <array>
#include <bit>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace nullskip::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
using Vector = std::array<T, sizeof(uint4) / sizeof(T)>;

template <class T>
__global__ void __launch_bounds__(kThreads) gate_kernel(T* values, const T* gates, std::int64_t count) {
  constexpr int kValues = std::tuple_size_v<Vector<T>>;
  ptx::start_next_kernel();
  const std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kValues;
  ptx::wait_for_previous_kernel();
  if (first + kValues > count) {
#pragma unroll 1
    for (std::int64_t i = first; i < count; ++i) values[i] = gated(values[i], gates[i]);
    return;
  }
  auto mine = std::bit_cast<Vector<T>>(__ldcg(reinterpret_cast<const uint4*>(values + first)));
  const auto theirs = std::bit_cast<Vector<T>>(__ldcg(reinterpret_cast<const uint4*>(gates + first)));
#pragma unroll
  for (int i = 0; i < kValues; ++i) mine[i] = gated(mine[i], theirs[i]);
  *reinterpret_cast<uint4*>(values + first) = std::bit_cast<uint4>(mine);
}

}  // namespace

void run(const Gate& gate, const Context& context) {
  with_float_type(gate.dtype, [&]<class T>(T /*type*/) {
    const LaunchShape shape{.grid = dim3(ceil_div<std::int64_t>(gate.count, kThreads * std::tuple_size_v<Vector<T>>)),
                            .block = dim3(kThreads),
                            .dependent = device_info(gate.device.index).overlaps_kernels()};
    launch<gate_kernel<T>>(shape, context, static_cast<T*>(gate.values), static_cast<const T*>(gate.gates), gate.count);
  });
}

}  // namespace nullskip::cuda
