#include "cuda/ampere/plan.h"

#include <algorithm>
#include <cmath>

#include "cuda/cost.h"
#include "cuda/tensor_cores.h"

namespace nullskip::cuda::ampere {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, for each CTA
constexpr double kStepBytes = 128;    // of a token

// One multiprocessor of an H100, like every other model here, so that they can be compared on any card. They follow
// from its data sheet, with mma at 60% of wgmma's rate, and are not fitted.
struct Costs {
  double mma_us = 0.93e-3;
  double widen_us = 1.2e-3;  // a register of each lane
  double shared_bytes_per_us = 224e3;
  double load_bytes_per_us = 50e3;
  double latency_us = 0.7;  // of memory
  double barrier_us = 0.1;
  double finish_us = 1.6e-4;  // an output
  double memory = 1.15;       // times the least time that memory needs
};

constexpr Costs kCosts;

double real(auto count) { return static_cast<double>(count); }

}  // namespace

const char* supports_tiles(const Problem& problem, int features, int tokens) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;  // coordinates and tiles are counted in 32 bits
  if (device_info(problem.device().index).capability < 80) return "it needs compute capability 8.0 or later";
  if (const char* reason = supports_tensor_cores(problem)) return reason;
  if (problem.tokens() > kMost ||
      ceil_div<std::int64_t>(problem.tokens(), tokens) * ceil_div<std::int64_t>(problem.out(), features) > kMost) {
    return "it takes at most 2^30 tokens and tiles";
  }
  return nullptr;
}

Staging staging(const Problem& problem) { return {problem, has_whole_vectors(problem.x)}; }

std::size_t staging_bytes(const Problem& problem) { return staging(problem).bytes(); }

// More CTAs come before longer rings: they also hide each other's barriers and epilogues.
Plan::Plan(const Problem& problem, const Work& work)
    : problem_(problem),
      device_(device_info(problem.device().index)),
      work_(work),
      feature_tiles_(ceil_div(static_cast<int>(problem.out()), work.features)),
      token_tiles_(ceil_div(static_cast<int>(problem.tokens()), work.tokens)),
      resident_(wanted_resident()) {
  const int asked = problem.settings.stages;
  const int fewest = std::max(kFewestSlots, std::min(asked, room(1)));
  while (resident_ > 1 && room(resident_) < fewest) --resident_;
  const int useful = std::max(kFewestSlots, static_cast<int>(std::ceil(work.steps / work.splits)));
  slots_ = asked > 0 ? fewest : std::min(room(resident_), useful);
}

int Plan::wanted_resident() const { return std::min(turns(), work_.most_resident); }

int Plan::room(int ctas) const {
  const int bytes = (device_.shared_bytes + kReservedBytes) / ctas - kReservedBytes;
  return std::min(bytes / (work_.splits * work_.slot_bytes), kMostSlots);
}

// The tiles that run together read the fewest bytes if their weights take as many as their tokens.
TileOrder Plan::order() const {
  const double x_bytes = real(work_.tokens * problem_.in() * size_of(problem_.x.dtype));
  const double weight_bytes = std::max(1.0, work_.steps * work_.weight_bytes);
  const double balanced = std::sqrt(resident_ * device_.multiprocessors * x_bytes / weight_bytes);
  const int groups = std::max(1, static_cast<int>(feature_tiles_ / std::max(1.0, balanced)));
  return {feature_tiles_, token_tiles_, ceil_div(feature_tiles_, groups)};
}

std::vector<Settings> Plan::alternatives() const {
  std::vector<Settings> all;
  for (int ctas = 1; ctas <= wanted_resident(); ++ctas) {
    const Settings ring{.stages = room(ctas)};
    if (ring.stages >= kFewestSlots && ring.stages != slots_ && std::ranges::count(all, ring) == 0) all.push_back(ring);
  }
  return all;
}

// How long a step keeps a multiprocessor busy.
double Plan::step_us() const {
  const DType x = problem_.x.dtype;
  const double columns = kStepBytes / real(size_of(x));
  const double mmas = work_.features / 16.0 * work_.tokens / 8 * columns / work_.mma_columns;
  // A warp reads each register of an operand once, for all of its products.
  const double weight_registers = mmas * 4 * 8 / work_.warp_tokens;
  const double x_registers = mmas * work_.mma_columns / (x == DType::int8 ? 16 : 8) * 16 / work_.warp_features;
  const bool widens_x = x == DType::float8_e4m3fn;
  const bool widens_weight = widens_x || problem_.weight.format.dtype != x;
  const double widened = (widens_weight ? weight_registers : 0) + (widens_x ? x_registers : 0);
  const double read_us = ((weight_registers + x_registers) * 128 + work_.slot_bytes) / kCosts.shared_bytes_per_us;
  const double loaded = work_.weight_bytes + real(problem_.tokens()) / token_tiles_ * kStepBytes;
  return overlapped(overlapped(loaded / kCosts.load_bytes_per_us, read_us),
                    mmas * kCosts.mma_us + widened * kCosts.widen_us);
}

// The busiest multiprocessor is bound either by its work, or by the latency of its waves of CTAs.
double Plan::estimated_us() const {
  const double tokens = real(problem_.tokens());
  const double busy_us = work_.steps * step_us() + work_.features * tokens / token_tiles_ * kCosts.finish_us;
  const double ring_steps = work_.steps / work_.splits;
  const double alone_us = kCosts.latency_us + std::max(busy_us + ring_steps * kCosts.barrier_us,
                                                       ring_steps * kCosts.latency_us / (slots_ - 0.5));
  const double tiles_us = std::max(turns() * busy_us, ceil_div(turns(), resident_) * alone_us);
  const double moved_bytes =
      feature_tiles_ * work_.steps * work_.weight_bytes +
      tokens * real(problem_.in() * size_of(problem_.x.dtype) + problem_.out() * size_of(problem_.output.y.dtype));
  const double us = work_.launch_us + overlapped(tiles_us, kCosts.memory * moved_bytes / kDramBytesPerUs);
  return device_.capability == 90 ? us * work_.hopper_margin : us;
}

}  // namespace nullskip::cuda::ampere
