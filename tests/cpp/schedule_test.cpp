// The persistent GPU kernels' schedule, which is plain host code.
#include "cuda/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/scalar.h"

namespace nullskip::cuda {
namespace {

constexpr int kFeatures = 256;
constexpr int kWide = 192;
constexpr int kGranule = 32;

Waves schedule_for(int out, int tokens, int ctas, std::int64_t feature_tile_bytes) {
  constexpr int kTokenBytes = 4096;
  return make_schedule({out, tokens, ctas, kFeatures, kWide, kGranule, 48, 3, feature_tile_bytes, true, kTokenBytes});
}

int narrow_beginners(int out, int tokens, std::int64_t feature_tile_bytes) {
  const Schedule schedule = schedule_for(out, tokens, 132, feature_tile_bytes).schedule;
  EXPECT_LT(schedule.narrow, kWide);
  int count = 0;
  for (int cta = 0; cta < 132; ++cta) count += schedule.place_for(cta, 132, cta).width < kWide ? 1 : 0;
  return count;
}

void expect_exact_cover(const Schedule& schedule, int out, int tokens, int ctas) {
  const int granules = ceil_div(tokens, kGranule);
  std::vector<int> visits(ceil_div(out, kFeatures) * granules);
  for (int item = 0; item < schedule.items(); ++item) {
    const Placement tile = schedule.place_for(item % ctas, ctas, item);
    ASSERT_TRUE(tile.feature < out && tile.token < tokens && tile.width <= kWide && tile.width % kGranule == 0);
    for (int token = tile.token; token < std::min(tile.token + tile.width, tokens); token += kGranule) {
      ++visits[tile.feature / kFeatures * granules + token / kGranule];
    }
  }
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits)) << out << " x " << tokens;
}

TEST(Schedule, CoversEveryTokenOnce) {
  for (const int out : {1, 256, 257, 1280, 4090, 11008, 40000}) {
    for (const int tokens : {1, 32, 33, 191, 192, 193, 700, 4001, 16384}) {
      for (const int ctas : {1, 7, 114, 132}) {
        for (const std::int64_t bytes : {18'432, 3'000'000}) {
          expect_exact_cover(schedule_for(out, tokens, ctas, bytes).schedule, out, tokens, ctas);
        }
      }
    }
  }
}

TEST(Schedule, NarrowsTheLastWave) {
  const Waves waves = schedule_for(4096, 4096, 132, 1'000'000);
  EXPECT_EQ(waves.wide_waves, 2);
  EXPECT_EQ(waves.narrow_waves, 1);
  EXPECT_EQ(waves.schedule.narrow, 128);
}

TEST(Schedule, HalfOfTheCtasBeginWithANarrowTile) { EXPECT_NEAR(narrow_beginners(4096, 4096, 1'000'000), 66, 8); }

TEST(Schedule, CtasKeepStepIfTheWeightWouldLeaveTheCache) { EXPECT_EQ(narrow_beginners(4096, 4096, 3'000'000), 0); }

TEST(Schedule, CtasKeepStepIfAWaveOfXWouldLeaveTheCache) { EXPECT_EQ(narrow_beginners(768, 20'000, 1'000'000), 0); }

}  // namespace
}  // namespace nullskip::cuda
