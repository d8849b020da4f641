#include "core/race.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace nullskip {
namespace {

constexpr double kHeatCutoffs[] = {1.2, 1.08};  // over the leader's best time, after the second and third round
constexpr std::size_t kRefined = 3;             // the most kernels whose alternatives run
constexpr double kRefinedCutoff = 1.5;
constexpr std::size_t kFinalRivals = 3;
constexpr double kNoise = 1.02;

constexpr int kRounds = 5;
constexpr int kFewestFinalRounds = 3;
constexpr double kStageUs = 2e5;  // a stage that has taken this long ends as early as it may

using Samples = std::vector<double>;

double median(Samples samples) {
  std::ranges::sort(samples);
  return samples[(samples.size() - 1) / 2];
}

// Sorts a few items by a time. Ties keep their order.
void rank(auto&& items, auto time) {
  for (auto item = items.begin(); item != items.end(); ++item) {
    std::rotate(std::ranges::upper_bound(items.begin(), item, std::invoke(time, *item), {}, time), item, item + 1);
  }
}

// The rounds of one stage. Every other one runs backwards.
class Rounds {
 public:
  explicit Rounds(Clock& clock) : clock_(clock) {}

  std::vector<double> next(std::vector<std::size_t> lanes) {
    const bool backwards = count_++ % 2 != 0;
    if (backwards) std::ranges::reverse(lanes);
    std::vector<double> times = clock_.lap(lanes);
    for (std::size_t i = 0; i < lanes.size(); ++i) spent_us_ += times[i] * clock_.calls(lanes[i]);
    if (backwards) std::ranges::reverse(times);
    return times;
  }

  [[nodiscard]] bool are_over(int fewest) const {
    return count_ >= kRounds || (count_ >= fewest && spent_us_ > kStageUs);
  }

 private:
  Clock& clock_;
  int count_ = 0;
  double spent_us_ = 0;
};

struct Racer {
  Trial trial;
  std::optional<std::size_t> lane;
  Samples samples;  // of its last stage

  [[nodiscard]] double best_us() const { return std::ranges::min(samples); }
  [[nodiscard]] double us() const { return median(samples); }
};

class Race {
 public:
  using Racers = std::vector<Racer*>;

  Race(std::span<const Trial> field, Track& track) : field_(field), track_(track) { all_.reserve(field.size()); }

  // Gives the entrants for which `wanted` holds and whose results are right.
  template <class Predicate>
  Racers enter(Predicate wanted) {
    Racers entered;
    for (const Trial& trial : field_) {
      if (!wanted(trial.choice)) continue;
      Racer& racer = all_.emplace_back(Racer{trial, track_.enter(trial.choice)});
      if (racer.lane) entered.push_back(&racer);
    }
    return entered;
  }

  // Gives those that are left, quickest first.
  Racers heats(Racers racers) {
    Rounds rounds = begin_stage(racers);
    run(rounds, racers);  // one sample alone may be a hiccup
    for (const double cutoff : kHeatCutoffs) {
      if (racers.size() > 1 && !rounds.are_over(1)) run(rounds, racers);
      const double limit_us = cutoff * std::ranges::min(racers, {}, &Racer::best_us)->best_us();
      std::erase_if(racers, [&](const Racer* racer) { return racer != incumbent() && racer->best_us() > limit_us; });
    }
    rank(racers, &Racer::us);
    return racers;
  }

  void final(const Racers& racers) {
    for (Rounds rounds = begin_stage(racers); !rounds.are_over(kFewestFinalRounds);) run(rounds, racers);
  }

  // The planner's choice, unless that is wrong.
  Racer* incumbent() { return all_.front().lane ? &all_.front() : nullptr; }

  [[nodiscard]] std::vector<Trial> results(const Racer* winner = nullptr) const {
    std::vector<Trial> trials;
    for (const Racer& racer : all_) {
      Trial& trial = *trials.insert(&racer == winner ? trials.begin() : trials.end(), racer.trial);
      if (racer.lane) trial.us = racer.us();
    }
    return trials;
  }

 private:
  Rounds begin_stage(const Racers& racers) {
    for (Racer* racer : racers) racer->samples.clear();
    return Rounds(track_.clock());
  }

  static void run(Rounds& rounds, const Racers& racers) {
    std::vector<std::size_t> lanes;
    for (const Racer* racer : racers) lanes.push_back(racer->lane.value_or(0));
    const std::vector<double> times = rounds.next(lanes);
    for (std::size_t i = 0; i < racers.size(); ++i) racers[i]->samples.push_back(times[i]);
  }

  std::span<const Trial> field_;
  Track& track_;
  std::vector<Racer> all_;  // never reallocated
};

// By more than noise, and in all rounds of the final but one.
bool beats(const Racer& rival, const Racer& incumbent) {
  int lost = 0;
  for (std::size_t round = 0; round < rival.samples.size(); ++round) {
    lost += rival.samples[round] >= incumbent.samples[round] ? 1 : 0;
  }
  return lost <= 1 && rival.us() * kNoise < incumbent.us();
}

}  // namespace

std::vector<Trial> entrants(KernelTable table, const Problem& problem, double hopeless) {
  std::vector<Trial> kernels;
  for (const Kernel* kernel : table) {
    const Candidate row = assess(*kernel, problem);
    if (row.refusal == nullptr) kernels.push_back({{kernel}, row.estimated_us});
  }
  rank(kernels, &Trial::estimated_us);
  std::vector<Trial> field;
  for (const Trial& trial : kernels) {
    if (trial.estimated_us > hopeless * kernels.front().estimated_us) break;
    field.push_back(trial);
    const Kernel* kernel = trial.choice.kernel;
    if (kernel->alternatives == nullptr) continue;
    for (const Settings& settings : kernel->alternatives(problem)) {
      const Choice choice{kernel, settings};
      if (std::ranges::find(field, choice, &Trial::choice) != field.end()) continue;
      field.push_back({choice, kernel->estimated_us(choice.applied_to(problem))});
    }
  }
  return field;
}

std::vector<Trial> race(std::span<const Trial> field, Track& track) {
  Race race(field, track);
  Race::Racers kernels = race.enter([](const Choice& choice) { return choice.settings == Settings{}; });
  if (kernels.empty()) return race.results();
  Race::Racers left = race.heats(kernels);

  rank(kernels, &Racer::us);
  kernels.resize(std::min(kernels.size(), kRefined));
  const Race::Racers alternatives = race.enter([&](const Choice& choice) {
    return choice.settings != Settings{} && std::ranges::any_of(kernels, [&](const Racer* best) {
             return best->trial.choice.kernel == choice.kernel && best->us() <= kRefinedCutoff * kernels.front()->us();
           });
  });
  if (!alternatives.empty()) {
    left.insert(left.end(), alternatives.begin(), alternatives.end());
    left = race.heats(left);
  }

  Racer* incumbent = race.incumbent();
  std::erase(left, incumbent);
  left.resize(std::min(left.size(), kFinalRivals));
  if (incumbent != nullptr) left.push_back(incumbent);
  if (left.size() > 1) race.final(left);
  if (incumbent != nullptr) {
    std::erase_if(left, [&](const Racer* racer) { return racer != incumbent && !beats(*racer, *incumbent); });
  }
  return race.results(std::ranges::min(left, {}, &Racer::us));
}

std::vector<Trial> survey(std::span<const Trial> field, Track& track) {
  Race race(field, track);
  if (const Race::Racers all = race.enter([](const Choice&) { return true; }); !all.empty()) race.final(all);
  return race.results();
}

TuningRecord record_of(std::span<const Trial> results) {
  std::vector<Trial> ranked(results.begin(), results.end());
  rank(std::span(ranked).subspan(1), &Trial::us);
  TuningRecord record{};
  double winner_us = 0;
  double lowest_us = std::numeric_limits<double>::infinity();
  for (const auto& [choice, estimated_us, us] : ranked) {
    if (choice.settings == Settings{}) lowest_us = std::min(lowest_us, estimated_us);
    if (choice == Choice{ranked.front().choice.kernel}) winner_us = estimated_us;
    if (us && std::ranges::find(record.timings, choice.kernel->name, &Timing::kernel) == record.timings.end()) {
      record.timings.push_back({choice.kernel->name, choice.settings, *us});
    }
  }
  record.handicap = lowest_us > 0 ? winner_us / lowest_us : 1;
  return record;
}

std::vector<double> median_us(Clock& clock, std::span<const std::size_t> lanes) {
  std::vector<Samples> samples(lanes.size());
  for (Rounds rounds(clock); !rounds.are_over(kFewestFinalRounds);) {
    const std::vector<double> times = rounds.next({lanes.begin(), lanes.end()});
    for (std::size_t i = 0; i < lanes.size(); ++i) samples[i].push_back(times[i]);
  }
  std::vector<double> medians(lanes.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace nullskip
