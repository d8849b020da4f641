// Shared by the instruction wrappers. They take shared memory as 32-bit addresses, as the hardware does.
#pragma once

#include <cstdint>
#include <type_traits>

#define NULLSKIP_DEVICE __device__ __forceinline__

namespace nullskip::cuda {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

// What tensor cores add products of T in.
template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, std::int8_t>, std::int32_t, float>;

inline constexpr int kWarpThreads = 32;
inline constexpr int kGroupWarps = 4;  // a group is a warpgroup
inline constexpr int kGroupThreads = kGroupWarps * kWarpThreads;

NULLSKIP_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

NULLSKIP_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
NULLSKIP_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// The compiler cannot hoist these out of a loop, and with them all that follows from them, into registers that are
// scarce.
NULLSKIP_DEVICE int fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpThreads);
}

NULLSKIP_DEVICE int fresh_cta_index() {
  int cta;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(cta));
  return cta;
}

// The shuffle tells the compiler that the result is the same across the warp, so it can use uniform registers.
NULLSKIP_DEVICE int warp_index() { return __shfl_sync(~0U, thread_index() / kWarpThreads, 0); }

}  // namespace nullskip::cuda
