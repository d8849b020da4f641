// The order in which a persistent kernel's CTAs take the tiles of y.
//
// CTA c takes items c, c + CTAs, and so on. Full-width tiles come first, in stripes of features that are narrow enough
// for their weights to stay in L2 while all tokens pass. The tokens that remain are cut into narrower tiles, sized to
// spread the last wave over all CTAs.
//
// CTAs that keep step would all store their results at once. One multiprocessor can store 32 bytes a cycle, but all
// together only about half of that each. So with short rows, half of the CTAs take their narrow tile first, if L2
// can keep what they share with the others meanwhile.
#pragma once

#include <cstdint>
#include <limits>

namespace nullskip::cuda {

// Where a tile lies in y. It may hang over y's edges.
struct Placement {
  int feature;
  int token;
  int width;  // in tokens
};

struct Schedule {
  int tile_features;
  int feature_tiles;
  int stripe_tiles;  // feature tiles in a stripe
  int wide;          // tokens in a full-width tile
  int wide_tiles;    // how many of those there are along the tokens
  int narrow;
  int narrow_tiles;
  int turned_from = std::numeric_limits<int>::max();  // the last wave's first item, if some CTAs begin with that wave

  [[nodiscard]] constexpr int items() const { return feature_tiles * (wide_tiles + narrow_tiles); }

  // The tile that CTA `cta` of so many takes in the turn of item `index`.
  [[nodiscard]] constexpr Placement place_for(int cta, int ctas, int index) const {
    const bool turned = (cta & 2) != 0 && cta < items() - turned_from;
    return place(!turned ? index : index == cta ? turned_from + cta : index - ctas);
  }

  [[nodiscard]] constexpr Placement place(int index) const {
    if (const int rest = index - feature_tiles * wide_tiles; rest >= 0) {
      return {rest / narrow_tiles * tile_features, wide_tiles * wide + rest % narrow_tiles * narrow, narrow};
    }
    const int first = index / (stripe_tiles * wide_tiles) * stripe_tiles;
    const int across = feature_tiles - first < stripe_tiles ? feature_tiles - first : stripe_tiles;
    const int within = index - first * wide_tiles;
    return {(first + within % across) * tile_features, within / across * wide, wide};
  }
};

struct ScheduleRequest {
  int out;
  int tokens;
  int ctas;
  int tile_features;
  int wide;
  int granule;          // widths are multiples of this
  int overhead_tokens;  // a tile takes as long as if it had this many more tokens
  int reading_tokens;   // the time, in tokens, to read one feature tile's weights from memory
  std::int64_t feature_tile_bytes;
  bool short_rows = false;       // whether storing a tile takes a good part of its time
  std::int64_t token_bytes = 0;  // of x, which matter only with short rows
};

struct Waves {
  Schedule schedule;
  int wide_waves;  // how many tiles of each width the busiest CTA takes
  int narrow_waves;
};

Waves make_schedule(const ScheduleRequest& request);

}  // namespace nullskip::cuda
