#include "cuda/schedule.h"

#include <algorithm>
#include <limits>

#include "core/scalar.h"
#include "cuda/cost.h"

namespace nullskip::cuda {
namespace {

// How much of one operand stays in L2 while the other passes through, and y too.
constexpr std::int64_t kOperandBytes = std::int64_t{16} << 20;

int stripe_tiles(int feature_tiles, std::int64_t feature_tile_bytes) {
  constexpr std::int64_t kFewestTiles = 8;  // with fewer, rereading x costs more than rereading weights
  const auto most = static_cast<int>(std::max(kFewestTiles, kOperandBytes / feature_tile_bytes));
  return ceil_div(feature_tiles, ceil_div(feature_tiles, most));
}

}  // namespace

Waves make_schedule(const ScheduleRequest& request) {
  const auto [out, tokens, ctas, tile_features, wide, granule, overhead, reading, feature_tile_bytes, short_rows,
              token_bytes] = request;
  const int feature_tiles = ceil_div(out, tile_features);
  Waves best{};
  std::int64_t best_span = std::numeric_limits<std::int64_t>::max();

  // The wide tiles read all the weights, and the narrow ones do so again.
  const std::int64_t shortest = feature_tiles * feature_tile_bytes > kCachedBytes ? feature_tiles * reading : 0;
  const auto phase_span = [shortest, &request](std::int64_t waves, int width) {
    return waves == 0 ? 0 : std::max(shortest, waves * (width + request.overhead_tokens));
  };

  // Try as many whole waves of wide tiles as there are, and one fewer, with every width for the rest.
  const int most_waves = feature_tiles * ceil_div(tokens, wide) / ctas;
  for (int waves = most_waves; waves >= std::max(most_waves - 1, 0); --waves) {
    const auto wide_tiles = static_cast<int>(std::int64_t{waves} * ctas / feature_tiles);
    const int wide_waves = ceil_div(feature_tiles * wide_tiles, ctas);
    const int rest = std::max(tokens - wide_tiles * wide, 0);
    for (int narrow = wide; narrow > 0; narrow -= granule) {
      const Schedule schedule{tile_features, feature_tiles, 0, wide, wide_tiles, narrow, ceil_div(rest, narrow)};
      const int narrow_waves = ceil_div(schedule.items(), ctas) - wide_waves;
      const std::int64_t span = phase_span(wide_waves, wide) + phase_span(narrow_waves, narrow);
      if (span >= best_span) continue;
      best = {schedule, wide_waves, narrow_waves};
      best_span = span;
    }
  }
  best.schedule.stripe_tiles = stripe_tiles(feature_tiles, feature_tile_bytes);
  // CTAs that are out of step read the same data at different times, so the weight and a wave's x must stay in L2.
  const std::int64_t wave_bytes = token_bytes * wide * ceil_div(ctas, best.schedule.stripe_tiles);
  if (short_rows && shortest == 0 && wave_bytes <= kOperandBytes) {
    best.schedule.turned_from = (best.schedule.items() - 1) / ctas * ctas;
  }
  return best;
}

}  // namespace nullskip::cuda
