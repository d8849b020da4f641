// Blocks for few tokens. A vector's lanes are outputs, and the weight streams through once.
//
// A block is column-major, so each input is broadcast against a few vectors that lie side by side. x is [token][column]
// and the sums are [token][feature].
#include <cstring>
#include <utility>

#include "cpu/block_patch.h"
#include "cpu/kernels/cost.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/staging.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

constexpr int kTileTokens = 4;
constexpr std::int64_t kBlockColumns = 16384;

constexpr int most_vectors(int tokens) { return 4 * tokens < kRegisters - 4 ? 4 : 2; }

// Where a patch's products come from, and go.
struct Operands {
  const float* x;
  std::int64_t x_pitch;
  float* sums;  // of its first feature
  std::int64_t sums_pitch;
  bool integers;
};

// Only the first `count` lanes are the patch's.
NULLSKIP_INLINE void add_lanes(float* sums, Floats totals, std::int64_t count, bool integers) {
  if (count >= kLanes) return add_totals(sums, totals, integers);
  float lanes[kLanes] = {};
  for (std::int64_t i = 0; i < count; ++i) lanes[i] = sums[i];
  add_totals(lanes, totals, integers);
  for (std::int64_t i = 0; i < count; ++i) sums[i] = lanes[i];
}

template <class T, int kTokens, int kVectors>
NULLSKIP_INLINE void add_column(const T* values, const float* x, std::int64_t x_pitch,
                                Floats (&totals)[kVectors][kTokens]) {
  NULLSKIP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats weights = load_vector(values + v * kLanes);
    NULLSKIP_UNROLL
    for (int t = 0; t < kTokens; ++t) totals[v][t] = fma(weights, all(x[t * x_pitch]), totals[v][t]);
  }
}

// One token has totals for even columns and for odd ones, so that additions need not wait for each other. That must not
// depend on kVectors, or the cut into tiles would change a result.
template <class T, int kTokens, int kVectors>
void multiply(const Patch& patch, const Operands& at) {
  constexpr int kWays = kTokens == 1 ? 2 : 1;
  constexpr std::int64_t kBytes = kVectors * kLanes * sizeof(T);
  const T* const first = patch.values<T>();
  const std::int64_t pitch = patch.pitch();
  const std::int64_t ahead = round_up<std::int64_t>(kStreamAhead, pitch * sizeof(T));
  const bool has_room = patch.has_room(kVectors * kLanes);
  // Memory is slow to serve parts of columns, and quickest with several streams that have no gaps. So in a block taller
  // than the patch, each line that is read prefetches one from a stream of its own in the next block row. With four
  // such streams that pays in any block. Otherwise the patch prefetches its own later columns.
  constexpr std::int64_t kStreams = ceil_div<std::int64_t>(2 * kBytes, kCacheLine);
  constexpr bool kFeedsStreams = kLevel == Level::avx2 && kStreams >= 4;  // AVX-512 is near its peak without
  const bool fetches_next_row = pitch > kVectors * kLanes || (kFeedsStreams && pitch == kVectors * kLanes);
  const std::int64_t upcoming = patch.share_of_upcoming() * std::int64_t{sizeof(T)};
  const std::int64_t stream_bytes = patch.stored_columns() * kBytes / kStreams;
  Floats totals[kWays][kVectors][kTokens] = {};
  for (std::int64_t index = 0, column = 0; index < patch.runs(); ++index) {
    const Range columns = patch.run(index);
    const float* x = at.x + columns.first;
    const float* const end = x + columns.count;
    for (; has_room && x + 1 < end; x += 2, column += 2) {
      const T* values = first + column * pitch;
      if (fetches_next_row) {
        NULLSKIP_UNROLL
        for (int i = 0; i < kStreams; ++i) {
          prefetch<Cache::l2>(first, upcoming + i * stream_bytes + column * (kBytes / kStreams));
        }
      } else {
        prefetch<Cache::l1>(values, ahead, kBytes);
        if (2 * kBytes > kCacheLine) prefetch<Cache::l1>(values + pitch, ahead, kBytes);
      }
      add_column<T>(values, x, at.x_pitch, totals[0]);
      add_column<T>(values + pitch, x + 1, at.x_pitch, totals[kWays - 1]);
    }
    for (; x < end; ++x, ++column) {
      const T* values = first + column * pitch;
      T padded[kVectors * kLanes] = {};
      const T* from =
          has_room ? values : static_cast<T*>(std::memcpy(padded, values, patch.features().count * sizeof(T)));
      if ((x - at.x - columns.first) % 2 == 0) {
        add_column<T>(from, x, at.x_pitch, totals[0]);
      } else {
        add_column<T>(from, x, at.x_pitch, totals[kWays - 1]);
      }
    }
  }
  NULLSKIP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    NULLSKIP_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Floats sum = kWays == 1 ? totals[0][v][t] : totals[0][v][t] + totals[kWays - 1][v][t];
      add_lanes(at.sums + t * at.sums_pitch + v * kLanes, sum, patch.features().count - v * kLanes, at.integers);
    }
  }
}

template <class T, int kTokens>
void add_block(const Problem& problem, const Tile& tile, Range columns) {
  constexpr int kMost = most_vectors(kTokens);
  const block::Blocks weight(problem.weight);
  const Range real = Range{0, problem.in()}.part(columns.first, columns.count);
  bool staged = false;  // a block in which the tile stores nothing costs only the search
  for (std::int64_t feature = tile.features.first; feature < tile.features.end();) {
    const Patch patch(weight, tile.features.part(feature, kMost * kLanes), real);
    const Operands at{tile.x, columns.count, tile.sums + feature - tile.features.first, feature_pitch(tile),
                      has_integer_sums(problem)};
    feature = patch.features().end();
    if (patch.empty()) continue;
    if (!std::exchange(staged, true)) stage(problem, tile, columns);
    with_count<kMost>(ceil_div<std::int64_t>(patch.features().count, kLanes),
                      [&](auto vectors) { multiply<T, kTokens, vectors()>(patch, at); });
  }
}

void compute(const Problem& problem, const Tile& tile) {
  const std::int64_t block_columns = has_integer_sums(problem) ? kExactProducts : kBlockColumns;
  for (std::int64_t column = 0; column < problem.in(); column += block_columns) {
    const Range columns = block_at(problem, column, block_columns);
    with_value_type(problem.weight.format.dtype, [&]<class T>(T) {
      with_count<kTileTokens>(tile.tokens.count, [&](auto tokens) { add_block<T, tokens()>(problem, tile, columns); });
    });
  }
  finish(problem, tile);
}

double serial_us(const Problem& problem) {
  constexpr double kTokenCycles = 1.2;
  return decode_us(problem, kBlockDecode, million_block_values(problem, kLanes), kTokenCycles);
}

}  // namespace

constexpr TiledKernel kBlockDecode{.token_multiple = 1,
                                   .tile_tokens = kTileTokens,
                                   .tile_features = 1024,
                                   .block_columns = kBlockColumns,
                                   .serial_us = serial_us,
                                   .compute = compute,
                                   .values_before = block_values_before};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
