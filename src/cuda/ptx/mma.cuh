// A warp's product of a[16 x 16] and b[8 x 16]ᵀ, added to sums[16 x 8].
//
// Lane 4g + q holds word q of each 16 bytes of a row: of a's rows g and g + 8, in turn, and of b's row g. Its sums are
// those of rows g and g + 8, each in columns 2q and 2q + 1.
#pragma once

#include <concepts>

#include "core/scalar.h"
#include "cuda/ptx/common.cuh"

namespace nullskip::cuda::ptx {

// One mma covers a panel of the weight's rows, and a panel of tokens.
inline constexpr int kPanelRows = 16;
inline constexpr int kPanelTokens = 8;

// Of a matrix of 8 x 8 16-bit values, in which lane 4g + q holds word q of row g.
NULLSKIP_DEVICE u32 transpose_matrix(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

#define NULLSKIP_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class T>
NULLSKIP_DEVICE void mma(SumOf<T> (&sums)[4], const u32 (&a)[2 * sizeof(T)], const u32 (&b)[sizeof(T)]) {
  if constexpr (std::is_same_v<T, Half>) NULLSKIP_MMA("f16");
  if constexpr (std::is_same_v<T, BFloat16>) NULLSKIP_MMA("bf16");
  if constexpr (std::is_same_v<T, std::int8_t>) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));
  }
}

// The same for 32 columns of int8, which run at twice the rate of 16.
template <std::same_as<std::int8_t> T>
NULLSKIP_DEVICE void mma(std::int32_t (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#define NULLSKIP_MMA_SPARSE(shape, types, sum)                                                               \
  asm("mma.sp::ordered_metadata.sync.aligned." shape ".row.col." types                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                 \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places), \
        "n"(Selector))

// With a in 2:4, over 64 bytes of b's rows. In 16 bits, lanes 4g and 4g + 1 give the places of one strip each, for rows
// g and g + 8, or with a Selector of 1 the next two lanes do. In 8 bits, lane 4g + q gives those of row g + 8 * (q %
// 2), for the two strips from 2 * (q / 2) on.
template <class T, int Selector = 0>
NULLSKIP_DEVICE void mma_sparse(SumOf<T> (&sums)[4], const u32 (&a)[4], const u32 (&b)[4], u32 places) {
  if constexpr (std::is_same_v<T, Half>) NULLSKIP_MMA_SPARSE("m16n8k32", "f32.f16.f16.f32", "+f");
  if constexpr (std::is_same_v<T, BFloat16>) NULLSKIP_MMA_SPARSE("m16n8k32", "f32.bf16.bf16.f32", "+f");
  if constexpr (std::is_same_v<T, std::int8_t>) NULLSKIP_MMA_SPARSE("m16n8k64", "s32.s8.s8.s32", "+r");
}

}  // namespace nullskip::cuda::ptx
