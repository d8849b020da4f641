// What the GPU kernels' cost models share. Their constants were fitted on an H100: for 2:4 over 50 or more random
// layers that no benchmark has, at 1 to 8,192 tokens and in all types, for blocks over 144 at 24 to 30,000, and for
// unstructured weights over layers of Llama-2-7B's sizes. They only have to rank kernels; a single estimate may be off
// by 10% or more.
#pragma once

#include <cmath>
#include <cstdint>

namespace nullskip::cuda {

inline constexpr double kDramBytesPerUs = 3.05e6;

// The largest weight that is still in L2 when it is needed again.
inline constexpr std::int64_t kCachedBytes = std::int64_t{24} << 20;

// The time of two things that run at once. Their overlap is imperfect, above all when they take about as long.
inline double overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

}  // namespace nullskip::cuda
