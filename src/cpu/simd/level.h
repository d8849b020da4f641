// Every file in cpu/kernels is compiled once for each level of instructions, into a namespace of that name.
//
// No file gets a flag such as -mavx2. An inline function from a shared header could then be emitted with those
// instructions, and the linker might keep that copy for everyone. Only what stands between NULLSKIP_LEVEL_BEGIN and
// NULLSKIP_LEVEL_END has them, so all includes come before, and whatever runs on any CPU comes after.
#pragma once

#include "cpu/processor.h"

#define NULLSKIP_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define NULLSKIP_PUSH_TARGET(features) \
  NULLSKIP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define NULLSKIP_POP_TARGET NULLSKIP_PRAGMA(clang attribute pop)
#else
#define NULLSKIP_PUSH_TARGET(features) NULLSKIP_PRAGMA(GCC push_options) NULLSKIP_PRAGMA(GCC target(features))
#define NULLSKIP_POP_TARGET NULLSKIP_PRAGMA(GCC pop_options)
#endif

#ifdef NULLSKIP_AVX512
#define NULLSKIP_LEVEL avx512
#define NULLSKIP_LEVEL_NAME "avx512"
#define NULLSKIP_LEVEL_BEGIN \
  NULLSKIP_PUSH_TARGET("avx2,bmi,bmi2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define NULLSKIP_LEVEL_END NULLSKIP_POP_TARGET
#elif defined(NULLSKIP_AVX2)
#define NULLSKIP_LEVEL avx2
#define NULLSKIP_LEVEL_NAME "avx2"
#define NULLSKIP_LEVEL_BEGIN NULLSKIP_PUSH_TARGET("avx2,bmi,bmi2,f16c,fma")
#define NULLSKIP_LEVEL_END NULLSKIP_POP_TARGET
#else
#define NULLSKIP_LEVEL portable
#define NULLSKIP_LEVEL_NAME "portable"
#define NULLSKIP_LEVEL_BEGIN
#define NULLSKIP_LEVEL_END
#endif

#define NULLSKIP_INLINE [[gnu::always_inline]] inline

// For a loop whose bound is a small constant. Arrays of vectors stay in registers only if it is unrolled early.
#define NULLSKIP_UNROLL NULLSKIP_PRAGMA(GCC unroll 32)

namespace nullskip::cpu::NULLSKIP_LEVEL {

inline constexpr Level kLevel = Level::NULLSKIP_LEVEL;

inline constexpr int kLanes = kLevel == Level::avx512 ? 16 : kLevel == Level::avx2 ? 8 : 4;  // of 32 bits
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kLevel == Level::avx512 ? 32 : 16;
#endif

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
