// A thread takes one row of one cell, which is one chunk in 8 bits and two in 16.
#include "cuda/block/cells.cuh"
#include "cuda/block/widen.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/sync.cuh"

namespace nullskip::cuda::block {
namespace {

constexpr int kThreads = 256;

template <class Code, class T>
__global__ void __launch_bounds__(kThreads)
    widen_kernel(const uint4* from, uint4* to, std::int64_t chunks, int height) {
  ptx::start_next_kernel();
  const std::int64_t chunk = std::int64_t{blockIdx.x} * kThreads + thread_index();
  ptx::wait_for_previous_kernel();
  if (chunk >= chunks) return;
  const auto widened = [](u32 first, u32 second) {
    const uint2 low = ptx::widen_codes<Code, T>(first);
    const uint2 high = ptx::widen_codes<Code, T>(second);
    return uint4{low.x, low.y, high.x, high.y};
  };
  const uint4 codes = from[chunk];
  to += 2 * chunk - (chunk & (height - 1));
  to[0] = widened(codes.x, codes.y);
  to[height] = widened(codes.z, codes.w);
}

}  // namespace

std::size_t widened_bytes(const Problem& problem) {
  return problem.x.dtype == problem.weight.format.dtype ? 0 : static_cast<std::size_t>(2 * value_bytes(problem));
}

void widen(const Problem& problem, std::byte* to, const Context& context) {
  const Cells cells{Blocks(problem.weight)};
  const auto chunks = static_cast<std::int64_t>(widened_bytes(problem) / 2 / kChunkBytes);
  const LaunchShape shape{
      .grid = dim3(ceil_div<std::int64_t>(chunks, kThreads)), .block = dim3(kThreads), .dependent = true};
  with_16_bit_type(problem.x.dtype, [&]<class T>(T /*type*/) {
    with_code_type(problem.weight.format.dtype, [&]<class Code>(Code /*type*/) {
      launch<widen_kernel<Code, T>>(shape, context, reinterpret_cast<const uint4*>(cells.values),
                                    reinterpret_cast<uint4*>(to), chunks, cells.height);
    });
  });
}

}  // namespace nullskip::cuda::block
