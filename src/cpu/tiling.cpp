#include "cpu/tiling.h"

#include <atomic>
#include <memory>

#include "core/threads.h"

namespace nullskip::cpu {
namespace {

constexpr double kLeastUsPerWorker = 15;     // less work than this does not pay for waking a thread
constexpr std::int64_t kRowValues = 16;      // that cost as much as an empty row
constexpr std::int64_t kStackFloats = 6144;  // for calls so small that allocating a workspace would show

// The size of `parts` nearly equal parts of `total`.
std::int64_t part_size(std::int64_t total, std::int64_t parts, std::int64_t multiple) {
  return round_up(ceil_div(total, parts), multiple);
}

float* first_cache_line(std::span<std::byte> bytes) {
  void* start = bytes.data();
  std::size_t room = bytes.size();
  return static_cast<float*>(std::align(kCacheLine, sizeof(float), start, room));
}

}  // namespace

Tiling::Tiling(const TiledKernel& kernel, const Problem& problem)
    : kernel_(kernel), problem_(problem), serial_us_(kernel.serial_us(problem)) {
  if (problem.tokens() == 0 || problem.out() == 0) return;
  workers_ = static_cast<std::int64_t>(std::clamp<double>(serial_us_ / kLeastUsPerWorker, 1, problem.threads));
  const std::int64_t token_tiles = ceil_div(problem.tokens(), kernel.tile_tokens);
  tokens_ = part_size(problem.tokens(), token_tiles, kernel.token_multiple);

  // Each tile stages x for itself, so tiles are as wide as they can be while every worker gets an equal share. Shares
  // of equal work differ a little in width, and should still be one tile each.
  constexpr std::int64_t kManyRounds = 8;  // past this, a ragged last round costs little
  shares_ = ceil_div(problem.out(), balances() ? kernel.tile_features * 7 / 8 : kernel.tile_features);
  while (token_tiles * shares_ < kManyRounds * workers_ && token_tiles * shares_ % workers_ != 0) ++shares_;
  shares_ = std::min(shares_, ceil_div(problem.out(), kFeatureMultiple));
  workers_ = std::min(workers_, token_tiles * shares_);
  features_ = std::min(kernel.tile_features, part_size(problem.out(), balances() ? 1 : shares_, kFeatureMultiple));
}

std::int64_t Tiling::share_start(std::int64_t share) const {
  const std::int64_t groups = ceil_div(problem_.out(), kFeatureMultiple);
  const auto start = [&](std::int64_t group) { return std::min(group * kFeatureMultiple, problem_.out()); };
  if (!balances() || share == 0 || share == shares_) return start(groups * share / shares_);
  const auto work_before = [&](std::int64_t group) {
    return kernel_.values_before(problem_, start(group)) + kRowValues * start(group);
  };
  const std::int64_t goal = work_before(groups) / shares_ * share;
  std::int64_t low = 0;
  std::int64_t high = groups;
  while (high - low > 1) {
    const std::int64_t middle = (low + high) / 2;
    (work_before(middle) <= goal ? low : high) = middle;
  }
  return start(goal - work_before(low) <= work_before(high) - goal ? low : high);
}

std::int64_t Tiling::x_floats() const {
  return tokens_ * std::min(kernel_.block_columns, round_up(problem_.in(), kColumnMultiple)) + kernel_.spare_floats;
}

std::size_t Tiling::workspace_bytes() const {
  const std::int64_t floats = workers_ * scratch_floats();
  return floats <= kStackFloats ? 0 : static_cast<std::size_t>(floats) * sizeof(float) + kCacheLine;
}

// It rises with the serial time alone, so that the thread count never changes which kernel is chosen.
double Tiling::estimated_us() const {
  const double unshared = std::min(serial_us_, kLeastUsPerWorker);
  return unshared + (serial_us_ - unshared) / problem_.threads;
}

void Tiling::run(const Context& context) const {
  alignas(kCacheLine) float on_stack[kStackFloats];
  float* scratch = workspace_bytes() == 0 ? on_stack : first_cache_line(context.workspace);

  // Tokens run fastest, so that tiles in flight together share their weights in the cache.
  const std::int64_t token_tiles = ceil_div(problem_.tokens(), tokens_);
  std::atomic<std::int64_t> next = 0;
  parallel_for(context.threads, workers_, [&](std::int64_t worker) {
    float* x = scratch + worker * scratch_floats();
    float* sums = x + x_floats();
    for (std::int64_t task = next++; task < token_tiles * shares_; task = next++) {
      const Range tokens = Range{0, problem_.tokens()}.part(task % token_tiles * tokens_, tokens_);
      const std::int64_t first = share_start(task / token_tiles);
      const Range share{first, share_start(task / token_tiles + 1) - first};
      for (std::int64_t feature = first; feature < share.end(); feature += features_) {
        const Range features = share.part(feature, features_);
        std::fill_n(sums, tokens_ * round_up(features.count, kFeatureMultiple), 0.0F);
        kernel_.compute(problem_, {tokens, features, x, sums});
      }
    }
  });
}

}  // namespace nullskip::cpu
