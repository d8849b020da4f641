// What each level's build of cpu/kernels gives the backend. Only `kernels` may be used on a CPU that lacks the level.
#pragma once

#include <cstdint>
#include <span>

#include "core/planner.h"

namespace nullskip::cpu {

struct LevelCode {
  KernelTable kernels;
  float (*quantize_token)(const MatrixView& x, const MutableMatrixView& codes, std::int64_t token);  // gives its scale

  // The most that a thread can do, for benchmarks. Both return a sum, so that the work cannot be left out.
  float (*multiply_add)(std::int64_t count);
  float (*read)(std::span<const float> values);
};

namespace portable {
extern const LevelCode kCode;
}

#ifdef __x86_64__
namespace avx2 {
extern const LevelCode kCode;
}
namespace avx512 {
extern const LevelCode kCode;
}
#endif

// Of the highest level that may run.
const LevelCode& level_code();

}  // namespace nullskip::cpu
