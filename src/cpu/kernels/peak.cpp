// Both leave out what does not fill a whole turn of their loop.
#include "cpu/kernels/peak.h"

#include "cpu/simd/simd.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

float multiply_add(std::int64_t count) {
  constexpr int kChains = kRegisters * 3 / 4;  // more than any core has in flight
  Floats chains[kChains];
  NULLSKIP_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = all(static_cast<float>(i));
  const Floats factor = all(-1 + 1 / static_cast<float>(count + 2));  // values keep changing, as real ones do
  for (; count >= kChains * kLanes; count -= kChains * kLanes) {
    NULLSKIP_UNROLL
    for (Floats& chain : chains) chain = fma(chain, factor, factor);
  }
  NULLSKIP_UNROLL
  for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
  return sum_of_lanes(chains[0]);
}

float read(std::span<const float> values) {
  constexpr int kStreams = 8;  // one alone keeps too few misses in flight
  constexpr std::int64_t kLineFloats = kCacheLine / sizeof(float);
  const std::int64_t length = std::ssize(values) / kStreams / kLineFloats * kLineFloats;
  Floats sums[kStreams] = {};
  for (std::int64_t i = 0; i < length; i += kLineFloats) {
    NULLSKIP_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const float* line = values.data() + stream * length + i;
      prefetch<Cache::l1>(line, kStreamAhead / 2);
      sums[stream] += load_vector(line);
    }
  }
  NULLSKIP_UNROLL
  for (int i = 1; i < kStreams; ++i) sums[0] += sums[i];
  return sum_of_lanes(sums[0]);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
