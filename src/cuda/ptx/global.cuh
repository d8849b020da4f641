// Reads of global memory, other than the copy engine's.
#pragma once

#include <array>
#include <bit>

#include "cuda/ptx/common.cuh"

namespace nullskip::cuda::ptx {

// The policy for lines that L2 should give up before any other.
NULLSKIP_DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For data that is read once. It leaves the caches to the rest.
NULLSKIP_DEVICE u32 load_streaming(const void* from) {
  u32 word;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.b32 %0, [%1], %2;"
               : "=r"(word)
               : "l"(from), "l"(evict_first()));
  return word;
}

// The same for 2, 4 or 8 words, which are aligned to their size or to 16 bytes.
template <int Count>
NULLSKIP_DEVICE std::array<u32, Count> load_streaming(const void* from) {
  std::array<u32, Count> words;
  if constexpr (Count == 2) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(from), "l"(evict_first()));
  } else {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(static_cast<const u32*>(from) + i), "l"(evict_first()));
    }
  }
  return words;
}

// 1, 2 or 4 aligned words that this multiprocessor reads once, and others too.
template <int Count>
NULLSKIP_DEVICE std::array<u32, Count> load_once(const void* from) {
  using Vector = std::conditional_t<Count == 1, u32, std::conditional_t<Count == 2, uint2, uint4>>;
  return std::bit_cast<std::array<u32, Count>>(__ldcg(static_cast<const Vector*>(from)));
}

// A word that another kernel may be writing. It stays out of L1, where a later load could find it stale.
NULLSKIP_DEVICE int load_racing(const int* from) {
  int word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

NULLSKIP_DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
NULLSKIP_DEVICE void prefetch_line_to_l1(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

// Starts to copy 16 bytes to shared memory, or zeros in their place if they are not `inside`.
NULLSKIP_DEVICE void copy_vector(u32 to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

// The same for 8 bytes.
NULLSKIP_DEVICE void copy_pair(u32 to, const void* from, bool inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(inside ? 8 : 0) : "memory");
}

// Give it no cache hint: where `to` has a uniform part, ptxas 13.0 makes an illegal instruction of that.
NULLSKIP_DEVICE void copy_vector(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

NULLSKIP_DEVICE void copy_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

NULLSKIP_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies.
NULLSKIP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest Pending.
template <int Pending>
NULLSKIP_DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace nullskip::cuda::ptx
