// How the decode kernel spreads a launch's problems over the GPU, and how long it then takes.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "core/clusters.h"
#include "cuda/epilogue_rows.cuh"
#include "cuda/gathered_x.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/step.cuh"

namespace nullskip::cuda::semi {

// In shared memory, a gathered x follows the ring.
template <class Step>
constexpr int gathered_offset(int slots) {
  return round_up(ring_bytes(Step::kSlotBytes, slots), 128);
}

template <class Step>
constexpr bool kMayGather = Step::Tile::kTokens == GatheredX::kTileTokens && sizeof(typename Step::Input) == 2;

template <class Step>
struct DecodeConfig {
  using Tile = typename Step::Tile;

  int multiprocessors;
  int width;
  int token_tiles;
  int feature_tiles = 0;  // of all problems
  int stages;             // or zero
  int splits;
  int most_steps = 0;
  double read_us = 0;
  bool gathers;

  explicit DecodeConfig(const Problem& problem) : DecodeConfig({&problem, 1}) {}

  // Of several problems, each must have an x that the copy engine can read.
  explicit DecodeConfig(std::span<const Problem> problems)
      : multiprocessors(device_info(problems[0].device().index).multiprocessors),
        width(std::min(Tile::kTokens, static_cast<int>(problems[0].tokens()))),
        token_tiles(ceil_div(static_cast<int>(problems[0].tokens()), Tile::kTokens)),
        stages(problems[0].settings.stages) {
    int fewest_steps = std::numeric_limits<int>::max();
    for (const Problem& problem : problems) {
      const WeightTiles weight(problem, Step::kColumns);
      feature_tiles += feature_tiles_of(weight);
      fewest_steps = std::min(fewest_steps, weight.steps);
      most_steps = std::max(most_steps, weight.steps);
      read_us += weight.read_us();
    }
    const int asked = problems[0].settings.splits;
    splits = asked > 0 ? std::min({asked, fewest_steps, kLargestCluster}) : splits_for(fewest_steps);
    const MatrixView& x = problems[0].x;
    gathers = kMayGather<Step> && GatheredX::is_quick(x, steps() * Step::kBoxes) && !is_mappable(x);
  }

  static int feature_tiles_of(const WeightTiles& weight) { return ceil_div(weight.bands, Tile::kBands); }

  [[nodiscard]] int ctas() const { return feature_tiles * token_tiles * splits; }
  [[nodiscard]] int waves() const { return ceil_div(ctas(), cluster_room(multiprocessors, splits)); }
  [[nodiscard]] int steps() const { return ceil_div(most_steps, splits); }

  // How many CTAs share a multiprocessor. All waves are resident at once if they can be. A short call leaves room for
  // the next kernel to start beside it. A long one does not: that risks two of its own CTAs on one multiprocessor.
  // Nor do large clusters that widen, since they are often placed so, and that halves their pace.
  [[nodiscard]] int resident() const {
    constexpr double kShortUs = 12;
    int count = std::min(waves(), 4);
    const bool needs_room = Step::kMode == Mode::widened && splits > 2;
    if (count == 1 && read_us < kShortUs && slots_for(2) >= 6 && !needs_room) count = 2;
    while (slots_for(count) < kFewestSlots) --count;
    return count;
  }

  // The steps that make 8 MB of weights over all CTAs. That much in flight keeps memory busy, and more makes it less
  // fair; it is also about what memory delivers between one kernel's last load and the next one's first.
  [[nodiscard]] int steps_in_flight() const {
    constexpr std::int64_t kBytes = 8'000'000;
    const std::int64_t count = ceil_div(kBytes, std::int64_t{feature_tiles} * splits * Step::kWeightBytes);
    return std::min(static_cast<int>(count), steps());
  }

  // A call that could not start early finds its first loads queued behind these, and widening is too slow to catch up.
  [[nodiscard]] int prefetch_steps() const {
    return Step::kMode == Mode::widened ? std::max(1, steps_in_flight() / 2) : steps_in_flight();
  }

  [[nodiscard]] int slots() const {
    if (stages > 0) return std::clamp(stages, kFewestSlots, slots_for(1));
    return std::min(std::max(steps_in_flight(), 6), slots_for(resident()));
  }

  // More than the ring needs, where that keeps a second CTA away.
  [[nodiscard]] int shared_bytes() const {
    const bool alone = stages > 0 ? slots() > slots_for(2) : resident() == 1;
    return alone ? hopper_shared_bytes(1) : gathered_offset<Step>(slots()) + gathered_bytes();
  }

  // Other splits that fit the GPU, and the rings with which one to four CTAs share a multiprocessor.
  [[nodiscard]] std::vector<Settings> alternatives() const {
    std::vector<Settings> all;
    for (const int count : {1, 2, 3, 4, 6, 8}) {
      const int ctas = feature_tiles * token_tiles * count;
      const bool fits = count <= most_steps && ctas <= 4 * multiprocessors && 4 * count >= splits;
      if (count != splits && fits) all.push_back({.splits = count});
    }
    for (const int ctas : {1, 2, 3, 4}) {
      const Settings ring{.stages = slots_for(ctas)};
      const bool is_new = ring.stages != slots() && std::ranges::count(all, ring) == 0;
      if (ring.stages >= kFewestSlots && is_new) all.push_back(ring);
    }
    return all;
  }

 private:
  static constexpr int kSumBytes = Tile::kTokens * SumRows<Tile>::kRowBytes;  // which take the ring's place
  static constexpr int kFewestSlots = std::max(3, ceil_div(kSumBytes, Step::kSlotBytes));
  static_assert(kFewestSlots <= 6 && kFewestSlots <= ring_slots(Step::kSlotBytes, hopper_shared_bytes(1)));

  // Bandwidth is shared out by multiprocessor, so two CTAs on one would finish late.
  [[nodiscard]] int splits_for(int row_steps) const {
    constexpr int kFewestSteps = 2;
    int most = 1;
    for (const int count : {2, 3, 4, 6, 8}) {
      if (feature_tiles * token_tiles * count > cluster_room(multiprocessors, count)) break;
      if (row_steps >= count * kFewestSteps) most = count;
    }
    return most;
  }

  [[nodiscard]] int gathered_bytes() const { return gathers ? GatheredX::bytes(width, steps() * Step::kBoxes) : 0; }

  [[nodiscard]] int slots_for(int ctas) const {
    return ring_slots(Step::kSlotBytes, hopper_shared_bytes(ctas) - round_up(gathered_bytes(), 128));
  }
};

template <class Step>
double decode_us(const Problem& problem) {
  using Tile = typename Step::Tile;
  constexpr bool kWidens = Step::kMode == Mode::widened;
  const DecodeConfig<Step> config(problem);
  const double waves = config.waves();
  const double idle = 1 - config.ctas() / (waves * config.multiprocessors);
  const double read_us = config.read_us * (0.96 + 0.535 * (config.token_tiles - 1) + 0.12 * idle);
  const double load_us = (Step::kWeightBytes + config.width * Step::kBoxes * kBoxRowBytes) / 109e3;
  const double row_us = Tile::kTokens * (Step::kMode == Mode::promoted ? 2.19e-5 : 1.33e-5) + (kWidens ? 6.5e-4 : 0);
  const double latency_us = 0.114 + (kWidens ? 0.036 * Step::kBoxes : 0);
  const double step_us = overlapped(latency_us, waves * overlapped(load_us, Step::kBoxes * Tile::kFeatures * row_us));
  const double finish_us =
      waves * Tile::kFeatures * config.width * 1.42e-4 + 0.28 * std::log2(config.splits) + 0.1 * (waves - 1);
  return 1.85 + overlapped(read_us, config.steps() * step_us) + finish_us;
}

}  // namespace nullskip::cuda::semi
