// What the CPU that we run on can do.
#pragma once

#include <cstdint>

namespace nullskip::cpu {

// Each has all of the one before, and an operating system that saves its registers.
enum class Level : std::uint8_t {
  portable,
  avx2,    // with FMA, F16C and BMI2
  avx512,  // F, BW, DQ, VL and VNNI
};

// The CPU's, or that of NULLSKIP_CPU_CAPABILITY if it is lower. Both are read once.
Level level();

const char* name(Level level);

// Null, or why a kernel of that level cannot run.
const char* refusal(Level needed);

const char* processor_name();

}  // namespace nullskip::cpu
