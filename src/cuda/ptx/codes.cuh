// Conversions to and from 8-bit codes, several to a word, with the first in the lowest byte.
#pragma once

#include <type_traits>

#include "cuda/ptx/math.cuh"

namespace nullskip::cuda::ptx {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsFloat8 = true;
#else
inline constexpr bool kConvertsFloat8 = false;
#endif

// Two codes, rounded and saturated as by from_float, and above them two earlier ones.
template <class Code = std::int8_t>
NULLSKIP_DEVICE u32 round_codes(float first, float second, u32 above = 0) {
  if constexpr (std::is_same_v<Code, std::int8_t>) {
    u32 codes;
    asm("{.reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.pack.sat.s8.s32.b32 %0, b, a, %3;}"
        : "=r"(codes)
        : "f"(first), "f"(second), "r"(above));
    return codes;
  } else if constexpr (kConvertsFloat8) {
    std::uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return above << 16 | pair;
  } else {
    return above << 16 | u32{from_float<Float8>(second).bits} << 8 | from_float<Float8>(first).bits;
  }
}

// One of four int8 codes. The code plus 128 becomes the low byte of the float 2^23, since conversions from integers are
// slow.
NULLSKIP_DEVICE float widen_code(u32 codes, u32 byte) {
  return __uint_as_float(__byte_perm(codes ^ 0x80808080U, 0x4B000000U, 0x7440U + byte)) - (0x1p23F + 128);
}

// Two codes, from `byte` on, as a pair of T, which holds them exactly. Only Half keeps e4m3's NaN, which no weight has.
template <class Code, class T>
NULLSKIP_DEVICE u32 widen_code_pair(u32 codes, u32 byte = 0) {
  constexpr u32 kBoth = 0x10001;
  constexpr u32 kSigns = 0x8000 * kBoth;  // which is also -0, the addend that changes nothing
  const u32 low = __byte_perm(codes, 0, 0x4140U + byte * 0x101);
  const u32 high = __byte_perm(codes, 0, 0x1404U + byte * 0x1010);
  if constexpr (std::is_same_v<Code, std::int8_t> && std::is_same_v<T, Half>) {
    // (1024 + 128 + code) - 1152
    return fma_pair<T>(__byte_perm(codes ^ 0x80808080U, 0x64, 0x4140U + byte * 0x101), 0x3C00 * kBoth, 0xE480 * kBoth);
  } else if constexpr (std::is_same_v<Code, std::int8_t>) {
    // bfloat16 has room for seven bits only: (128 + those) - (128 + the eighth).
    return fma_pair<T>((low & 0x80 * kBoth) | 0x4300 * kBoth, 0xBF80 * kBoth, (low & 0x7F * kBoth) | 0x4300 * kBoth);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return fma_pair<T>((high & kSigns) | (high & ~kSigns) >> 4, 0x7B80 * kBoth, kSigns);  // times 2^120
  } else if constexpr (kConvertsFloat8) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<std::uint16_t>(codes >> 8 * byte)));
    return pair;
  } else {
    const u32 magnitudes = high & ~kSigns;
    const u32 nans = (magnitudes + 0x100 * kBoth) & kSigns;
    return fma_pair<T>((high & kSigns) | (magnitudes | nans) >> 1, 0x5C00 * kBoth, kSigns);  // times 2^8
  }
}

template <class Code, class T>
NULLSKIP_DEVICE uint2 widen_codes(u32 codes) {
  return {widen_code_pair<Code, T>(codes, 0), widen_code_pair<Code, T>(codes, 2)};
}

NULLSKIP_DEVICE float2 widen_float8_pair(std::uint16_t pair) {
  return widen_pair<Half>(widen_code_pair<Float8, Half>(pair));
}

}  // namespace nullskip::cuda::ptx
