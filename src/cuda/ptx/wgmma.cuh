// Hopper's warpgroup products. They run asynchronously, from fence through commit to wait.
#pragma once

#include <type_traits>

#include "core/scalar.h"
#include "cuda/ptx/common.cuh"

namespace nullskip::cuda::ptx {

// Describes an operand in shared memory whose rows are 128 bytes, swizzled as the copy engine leaves them.
NULLSKIP_DEVICE u64 swizzled_operand(u32 address) {
  return u64{1} << 62 | u64{1024 / 16} << 32 | (address & 0x3FFFFU) / 16;
}

// The same for rows of 64 bytes.
NULLSKIP_DEVICE u64 half_swizzled_operand(u32 address) {
  return u64{2} << 62 | u64{512 / 16} << 32 | (address & 0x3FFFFU) / 16;
}

// The same for an operand that is transposed: 64 of its rows lie side by side in 128 bytes, one such line an input.
NULLSKIP_DEVICE u64 transposed_operand(u32 address) { return swizzled_operand(address) | 1024 / 16 << 16; }

// The same for unswizzled core matrices of 8 rows x 16 bytes, given how many bytes apart they lie.
NULLSKIP_DEVICE u64 core_matrix_operand(u32 address, u32 along_inputs, u32 along_rows) {
  return u64{along_rows / 16} << 32 | along_inputs / 16 << 16 | (address & 0x3FFFFU) / 16;
}

// Only the low word changes. Given the whole as a sum, the compiler would add a carry to every wgmma's latency.
NULLSKIP_DEVICE u64 advance_operand(u64 operand, int bytes) {
  u32 low;
  u32 high;
  asm("mov.b64 {%0, %1}, %2;" : "=r"(low), "=r"(high) : "l"(operand));
  asm("mov.b64 %0, {%1, %2};" : "=l"(operand) : "r"(low + bytes / 16), "r"(high));
  return operand;
}

NULLSKIP_DEVICE u32 operand_address(u64 operand) { return (static_cast<u32>(operand) & 0x3FFFU) * 16; }

NULLSKIP_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NULLSKIP_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
NULLSKIP_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums to before the wait that precedes this.
template <int Count>
NULLSKIP_DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int Count>
NULLSKIP_DEVICE void pin(std::int32_t (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// Zeroes sums with an instruction each. Given copies of one zero, ptxas may serialize the wgmmas that add to them.
template <class Sum, int Count>
NULLSKIP_DEVICE void clear(Sum (&sums)[Count]) {
#pragma unroll
  for (Sum& sum : sums) {
    if constexpr (std::is_floating_point_v<Sum>) {  // NOLINT(bugprone-branch-clone): the constraints differ
      asm volatile("mov.b32 %0, 0;" : "=f"(sum));
    } else {
      asm volatile("mov.b32 %0, 0;" : "=r"(sum));
    }
  }
}

// Inline PTX must name each register, so the lists for a width extend those of the width before.
// clang-format off
#define NULLSKIP_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NULLSKIP_LIST_32 NULLSKIP_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NULLSKIP_LIST_64 NULLSKIP_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NULLSKIP_LIST_96 NULLSKIP_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NULLSKIP_LIST_128 NULLSKIP_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NULLSKIP_LIST_160 NULLSKIP_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NULLSKIP_LIST_192 NULLSKIP_LIST_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NULLSKIP_LIST_224 NULLSKIP_LIST_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NULLSKIP_LIST_256 NULLSKIP_LIST_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// K is the registers' constraint.
#define NULLSKIP_FOUR(K, i) K(sums[i]), K(sums[(i) + 1]), K(sums[(i) + 2]), K(sums[(i) + 3])
#define NULLSKIP_SIXTEEN(K, i) NULLSKIP_FOUR(K, i), NULLSKIP_FOUR(K, (i) + 4), NULLSKIP_FOUR(K, (i) + 8), NULLSKIP_FOUR(K, (i) + 12)
#define NULLSKIP_SUMS_16(K) NULLSKIP_FOUR(K, 0), NULLSKIP_FOUR(K, 4)
#define NULLSKIP_SUMS_32(K) NULLSKIP_SIXTEEN(K, 0)
#define NULLSKIP_SUMS_64(K) NULLSKIP_SUMS_32(K), NULLSKIP_SIXTEEN(K, 16)
#define NULLSKIP_SUMS_96(K) NULLSKIP_SUMS_64(K), NULLSKIP_SIXTEEN(K, 32)
#define NULLSKIP_SUMS_128(K) NULLSKIP_SUMS_96(K), NULLSKIP_SIXTEEN(K, 48)
#define NULLSKIP_SUMS_160(K) NULLSKIP_SUMS_128(K), NULLSKIP_SIXTEEN(K, 64)
#define NULLSKIP_SUMS_192(K) NULLSKIP_SUMS_160(K), NULLSKIP_SIXTEEN(K, 80)
#define NULLSKIP_SUMS_224(K) NULLSKIP_SUMS_192(K), NULLSKIP_SIXTEEN(K, 96)
#define NULLSKIP_SUMS_256(K) NULLSKIP_SUMS_224(K), NULLSKIP_SIXTEEN(K, 112)

// The arguments in capitals number the operands that follow the sums.
#define NULLSKIP_SPARSE(K, types, modifiers, n, A, B, META, SELECTOR, ADD)                                \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                              \
               "wgmma.mma_async.sp.sync.aligned.m64n" #n types " {" NULLSKIP_LIST_##n "}, %" #A ", %" #B  \
               ", %" #META ", %" #SELECTOR ", p" modifiers ";}"                                           \
               : NULLSKIP_SUMS_##n(K) : "l"(a), "l"(b), "r"(metadata), "n"(Selector), "r"(add ? 1 : 0))
#define NULLSKIP_SPARSE_WIDTH(n, ...)                                                  \
  if constexpr (Width == (n) && std::is_same_v<T, Half>)                               \
    NULLSKIP_SPARSE("+f", "k32.f32.f16.f16", ", 1, 1, 0, 0", n, __VA_ARGS__);          \
  if constexpr (Width == (n) && std::is_same_v<T, BFloat16>)                           \
    NULLSKIP_SPARSE("+f", "k32.f32.bf16.bf16", ", 1, 1, 0, 0", n, __VA_ARGS__);        \
  if constexpr (Width == (n) && std::is_same_v<T, Float8>)                             \
    NULLSKIP_SPARSE("+f", "k64.f32.e4m3.e4m3", ", 1, 1", n, __VA_ARGS__);              \
  if constexpr (Width == (n) && std::is_same_v<T, std::int8_t>)                        \
    NULLSKIP_SPARSE("+r", "k64.s32.s8.s8", "", n, __VA_ARGS__);

// sums[64 x Width] = a[64 x 64 bytes, 2:4] @ b[Width x 64 bytes]ᵀ, plus the old sums if `add`. It uses the first
// Width / 2 of each thread's sums. In 16 bits, Selector says which half of the threads supply the metadata.
template <class T, int Width, int Selector, int Count>
NULLSKIP_DEVICE void wgmma_sparse(SumOf<T> (&sums)[Count], u64 a, u64 b, u32 metadata, bool add) {
  static_assert(Width <= 2 * Count && Width <= 256 && (Width == 16 || Width % 32 == 0));
  static_assert(Selector == 0 || (Selector == 1 && sizeof(T) == 2));
  NULLSKIP_SPARSE_WIDTH(16, 8, 9, 10, 11, 12)
  NULLSKIP_SPARSE_WIDTH(32, 16, 17, 18, 19, 20)
  NULLSKIP_SPARSE_WIDTH(64, 32, 33, 34, 35, 36)
  NULLSKIP_SPARSE_WIDTH(96, 48, 49, 50, 51, 52)
  NULLSKIP_SPARSE_WIDTH(128, 64, 65, 66, 67, 68)
  NULLSKIP_SPARSE_WIDTH(160, 80, 81, 82, 83, 84)
  NULLSKIP_SPARSE_WIDTH(192, 96, 97, 98, 99, 100)
  NULLSKIP_SPARSE_WIDTH(224, 112, 113, 114, 115, 116)
  NULLSKIP_SPARSE_WIDTH(256, 128, 129, 130, 131, 132)
}

#define NULLSKIP_HELD(type, n, A0, A1, A2, A3, B, META, SELECTOR, ADD)                                              \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                        \
               "wgmma.mma_async.sp.sync.aligned.m64n" #n "k32.f32." type "." type " {" NULLSKIP_LIST_##n "}, {%"    \
               #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", %" #META ", %" #SELECTOR ", p, 1, 1, 0;}"             \
               : NULLSKIP_SUMS_##n("+f")                                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(metadata), "n"(Selector), "r"(add ? 1 : 0))
#define NULLSKIP_HELD_WIDTH(n, ...)                                                            \
  if constexpr (Width == (n) && std::is_same_v<T, Half>) NULLSKIP_HELD("f16", n, __VA_ARGS__); \
  if constexpr (Width == (n) && std::is_same_v<T, BFloat16>) NULLSKIP_HELD("bf16", n, __VA_ARGS__);

// The same in 16 bits with `a` in registers. Of a warp's 16 rows, lane 4g + q holds the groups q and q + 4, each of row
// g and then of row g + 8.
template <class T, int Width, int Selector, int Count>
NULLSKIP_DEVICE void wgmma_sparse(float (&sums)[Count], const u32 (&a)[4], u64 b, u32 metadata, bool add) {
  static_assert(Width <= 2 * Count && Width <= 256 && (Width == 16 || Width % 32 == 0) && sizeof(T) == 2);
  NULLSKIP_HELD_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15)
  NULLSKIP_HELD_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23)
  NULLSKIP_HELD_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39)
  NULLSKIP_HELD_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55)
  NULLSKIP_HELD_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71)
  NULLSKIP_HELD_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87)
  NULLSKIP_HELD_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103)
  NULLSKIP_HELD_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119)
  NULLSKIP_HELD_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135)
}

#define NULLSKIP_DENSE(K, types, modifiers, n, A, B, ADD)                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" NULLSKIP_LIST_##n "}, %" #A ", %" #B ", p"   \
               modifiers ";}"                                                                                 \
               : NULLSKIP_SUMS_##n(K) : "l"(a), "l"(b), "r"(add ? 1 : 0), "n"(TransposedA ? 1 : 0),      \
                 "n"(TransposedB ? 1 : 0))
#define NULLSKIP_DENSE_WIDTH(n, A, B, ADD, TA, TB)                                                            \
  if constexpr (Width == (n) && std::is_same_v<T, Half>)                                                      \
    NULLSKIP_DENSE("+f", "k16.f32.f16.f16", ", 1, 1, %" #TA ", %" #TB, n, A, B, ADD);                         \
  if constexpr (Width == (n) && std::is_same_v<T, BFloat16>)                                                  \
    NULLSKIP_DENSE("+f", "k16.f32.bf16.bf16", ", 1, 1, %" #TA ", %" #TB, n, A, B, ADD);                       \
  if constexpr (Width == (n) && std::is_same_v<T, Float8>)                                                    \
    NULLSKIP_DENSE("+f", "k32.f32.e4m3.e4m3", ", 1, 1", n, A, B, ADD);                                        \
  if constexpr (Width == (n) && std::is_same_v<T, std::int8_t>)                                               \
    NULLSKIP_DENSE("+r", "k32.s32.s8.s8", "", n, A, B, ADD);

// sums[64 x Width] = a[64 x 32 bytes] @ b[Width x 32 bytes]ᵀ, plus the old sums if `add`. It uses Width / 2 sums a
// thread. The flags say which of the two is a transposed_operand, which needs 16 bits.
template <class T, int Width, bool TransposedA, bool TransposedB = false>
NULLSKIP_DEVICE void wgmma_dense(SumOf<T>* sums, u64 a, u64 b, bool add) {
  static_assert((Width == 16 || Width == 32 || Width == 64) && (sizeof(T) == 2 || !(TransposedA || TransposedB)));
  NULLSKIP_DENSE_WIDTH(16, 8, 9, 10, 11, 12)
  NULLSKIP_DENSE_WIDTH(32, 16, 17, 18, 19, 20)
  NULLSKIP_DENSE_WIDTH(64, 32, 33, 34, 35, 36)
}
// clang-format on

}  // namespace nullskip::cuda::ptx
