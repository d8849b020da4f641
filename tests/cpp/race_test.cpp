#include "core/race.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>

namespace nullskip::test {
namespace {

std::vector<Settings> two_splits(const Problem& /*problem*/) {
  return {{.splits = 2}, {}, {.splits = 4}, {.splits = 2}};
}

template <int kUs>
constexpr Kernel fake(const char* name) {
  return {.name = name,
          .pattern = Pattern::semi,
          .device = DeviceKind::cpu,
          .supports = supports_all,
          .estimated_us = [](const Problem&) -> double { return kUs; },
          .alternatives = two_splits};
}

constexpr Kernel kRows[] = {fake<12>("b"), fake<10>("a"), fake<14>("c"), fake<16>("d"), fake<31>("hopeless")};
constexpr const Kernel* kTable[] = {&kRows[0], &kRows[1], &kRows[2], &kRows[3], &kRows[4]};

constexpr double kWrong = -1;

// Such as "a", or "a2" with two splits.
std::string label(const Choice& choice) {
  return choice.kernel->name + (choice.settings.splits == 0 ? "" : std::to_string(choice.settings.splits));
}

// A candidate takes 100 us unless `times` says otherwise, times the noise.
class FakeTrack final : public Track, public Clock {
 public:
  using Noise = std::function<double(const std::string& label, int run)>;

  explicit FakeTrack(std::map<std::string, double> times, Noise noise = {})
      : times_(std::move(times)), noise_(std::move(noise)) {}

  std::optional<std::size_t> enter(const Choice& choice) override {
    if (times_.try_emplace(label(choice), 100).first->second == kWrong) return std::nullopt;
    labels_.push_back(label(choice));
    return labels_.size() - 1;
  }

  Clock& clock() override { return *this; }

  std::vector<double> lap(std::span<const std::size_t> lanes) override {
    ++laps;
    std::vector<double> times;
    for (const std::size_t lane : lanes) {
      const std::string& name = labels_.at(lane);
      const int run = runs[name]++;
      times.push_back(times_[name] * (noise_ ? noise_(name, run) : 1));
    }
    return times;
  }

  std::vector<Trial> race() { return nullskip::race(entrants(kTable, {}), *this); }
  std::string winner() { return label(race().front().choice); }

  std::map<std::string, int> runs;
  int laps = 0;

 private:
  std::map<std::string, double> times_;
  Noise noise_;
  std::vector<std::string> labels_;
};

TEST(Race, EntersEachSettingOfEachKernelThatHasHopeOnce) {
  std::string labels;
  for (const Trial& trial : entrants(kTable, {})) labels += label(trial.choice) + " ";
  EXPECT_EQ(labels, "a a2 a4 b b2 b4 c c2 c4 d d2 d4 ");
}

TEST(Race, FindsTheQuickestKernelAndSetting) {
  EXPECT_EQ(FakeTrack({{"d", 80}}).winner(), "d");
  EXPECT_EQ(FakeTrack({{"b", 90}, {"a4", 70}}).winner(), "a4");
  EXPECT_EQ(FakeTrack({{"a", 70}, {"c", 95}, {"c2", 60}}).winner(), "c2");
}

TEST(Race, DropsTheSlowButNeverThePlannersChoice) {
  FakeTrack track({{"a", 500}, {"d", 300}});
  EXPECT_EQ(track.winner(), "b");
  EXPECT_EQ(track.runs["d"], 2);
  EXPECT_EQ(track.runs["d2"] + track.runs["a2"], 0);
  EXPECT_EQ(track.runs["a"], track.laps);
}

TEST(Race, KeepsThePlannersChoiceWithinNoise) {
  EXPECT_EQ(FakeTrack({{"b", 98.5}}).winner(), "a");
  EXPECT_EQ(FakeTrack({{"b", 97.5}}).winner(), "b");
}

TEST(Race, IsNotFooledByLuck) {
  const auto lucky_in_heats = [](const std::string& name, int run) { return name == "b" && run < 6 ? 0.95 : 1; };
  EXPECT_EQ(FakeTrack({}, lucky_in_heats).winner(), "a");
  const auto erratic = [](const std::string& name, int run) { return name != "b" ? 1 : run % 2 == 0 ? 0.95 : 1.05; };
  EXPECT_EQ(FakeTrack({}, erratic).winner(), "a");
}

TEST(Race, ForgivesOneSpike) {
  for (int spike = 0; spike < 11; ++spike) {
    const auto noise = [&](const std::string& name, int run) { return name == "b" && run == spike ? 5 : 1; };
    EXPECT_EQ(FakeTrack({{"b", 90}}, noise).winner(), "b") << spike;
  }
}

TEST(Race, IsFairOnACardThatSlowsDown) {
  double slowdown = 1;
  const auto throttling = [&](const std::string&, int) { return slowdown *= 1.005; };
  EXPECT_EQ(FakeTrack({}, throttling).winner(), "a");
  EXPECT_EQ(FakeTrack({{"c2", 90}}, throttling).winner(), "c2");
}

TEST(Race, TakesFewRoundsOfLongCalls) {
  FakeTrack track(
      {{"a", 1e6}, {"b", 0.9e6}, {"c", kWrong}, {"d", kWrong}, {"a2", 1e6}, {"a4", 1e6}, {"b2", 1e6}, {"b4", 1e6}});
  EXPECT_EQ(track.winner(), "b");
  EXPECT_EQ(track.laps, 5);
}

TEST(Race, ReportsTheWrongAndNeverKeepsThem) {
  FakeTrack track({{"a", kWrong}, {"b", 99}, {"b2", kWrong}});
  const std::vector<Trial> results = track.race();
  EXPECT_EQ(label(results.front().choice), "b");
  EXPECT_EQ(std::ranges::count_if(results, [](const Trial& trial) { return !trial.us; }), 2);
  const std::vector<Timing> expected{{"b", {}, 99}, {"c", {}, 100}, {"d", {}, 100}};
  EXPECT_EQ(record_of(results), (TuningRecord{1.2, expected}));
  EXPECT_FALSE(FakeTrack({{"a", kWrong}, {"b", kWrong}, {"c", kWrong}, {"d", kWrong}}).race().front().us);
}

TEST(Race, RecordsEachKernelAtItsBestAfterTheWinner) {
  const TuningRecord record =
      record_of(FakeTrack({{"b4", 99}, {"c", 110}, {"d", 120}, {"c2", 105}, {"c4", 107}}).race());
  const std::vector<Timing> expected{{"a", {}, 100}, {"b", {0, 4}, 99}, {"c", {0, 2}, 105}, {"d", {}, 120}};
  EXPECT_EQ(record, (TuningRecord{1, expected}));
}

TEST(MedianUs, OutvotesAColdFirstCallHoweverLong) {
  FakeTrack track({{"a", 1e6}}, [](const std::string&, int run) { return run == 0 ? 3 : 1; });
  const std::size_t lanes[] = {track.enter({&kRows[1]}).value_or(0)};
  EXPECT_EQ(median_us(track, lanes), std::vector{1e6});
}

TEST(Survey, TimesAllAlike) {
  FakeTrack track({{"d4", 900}});
  const std::vector<Trial> results = survey(entrants(kTable, {}, 10), track);
  ASSERT_EQ(results.size(), 15);
  EXPECT_EQ(results[11].us, 900);
  for (const Trial& trial : results) EXPECT_EQ(track.runs[label(trial.choice)], track.laps);
}

}  // namespace
}  // namespace nullskip::test
