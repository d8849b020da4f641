// Finds the quickest of a problem's kernels and settings. It knows neither the device nor the clock.
//
// Candidates take turns within each round, so that a throttling card or a noisy host slows all alike. Heats drop the
// slow ones: first among the kernels, and then with the other settings of the best few. The final has samples of its
// own, since whoever led the heats was also lucky there. The planner's choice runs in every round.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "core/dispatcher.h"

namespace nullskip {

class Clock {
 public:
  virtual ~Clock() = default;

  // Runs these lanes in this order, and gives each one's microseconds a call.
  virtual std::vector<double> lap(std::span<const std::size_t> lanes) = 0;

  // How many calls a lap makes in this lane.
  [[nodiscard]] virtual int calls(std::size_t /*lane*/) const { return 1; }
};

class Track {
 public:
  virtual ~Track() = default;

  // The candidate's lane on the clock, or nothing if its result is wrong.
  virtual std::optional<std::size_t> enter(const Choice& choice) = 0;
  virtual Clock& clock() = 0;
};

struct Trial {
  Choice choice;
  double estimated_us = 0;
  std::optional<double> us;  // the median in the last stage that it reached; nothing if it was wrong
};

// Kernels whose estimate is over so many times the lowest are not worth timing.
inline constexpr double kHopeless = 3;

// Each kernel that takes the problem and is not hopeless, followed by its alternatives. The planner's choice is first.
std::vector<Trial> entrants(KernelTable table, const Problem& problem, double hopeless = kHopeless);

// Both give the entrants that ran. After a race the winner is first, unless all are wrong. A survey drops nobody.
std::vector<Trial> race(std::span<const Trial> field, Track& track);
std::vector<Trial> survey(std::span<const Trial> field, Track& track);

// What to keep of a race that has a winner.
TuningRecord record_of(std::span<const Trial> results);

// Each lane's median over interleaved rounds.
std::vector<double> median_us(Clock& clock, std::span<const std::size_t> lanes);

}  // namespace nullskip
