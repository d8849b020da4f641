// How the block prefill kernel's CTAs get their tiles. A tile is some tokens of up to four bands.
//
// Tiles differ in cost, so they come from a counter. That also keeps all CTAs on the same few tokens, which then stay
// in L2. One warp, the scheduler, does the chain of dependent loads behind a tile, and leaves a record in shared
// memory. It takes a tile only when the first loader is nearly through the one before, so that no tile waits behind a
// slow one at the end. Another warp adds the epilogue's terms to the record.
#pragma once

#include "cuda/block/cells.cuh"
#include "cuda/epilogue_parts.cuh"
#include "cuda/ptx/sync.cuh"

namespace nullskip::cuda::block {

using nullskip::block::kTileBands;
static_assert(kBandRows == kPartSide);

inline constexpr int kConsumerGroups = 3;
inline constexpr int kConsumerWarps = kConsumerGroups * kGroupWarps;
inline constexpr int kConsumers = kConsumerGroups * kGroupThreads;
inline constexpr int kLoaders = 2;  // warps
inline constexpr int kMostTileTokens = 256;

struct Tiles {
  const std::int32_t* order;
  const u32* masks;
  int* counter;  // starts at zero; without one, each CTA takes every gridDim.x-th tile
  int mask_words;
  int bands;       // of the weight
  int tile_bands;  // of a tile
  int across;      // tiles that cover the bands
  int count;
  int width;        // in tokens; a multiple of kPartSide
  int splits;       // of the inputs; a CTA has split blockIdx.y of each of its tiles
  int split_words;  // of the masks
  int split_pitch;  // of y, which then holds partial sums

  [[nodiscard]] NULLSKIP_DEVICE int first_word() const { return static_cast<int>(blockIdx.y) * split_words; }
};

// Where a lane of a loader starts on its row of cells.
struct RowCursor {
  u32 cell;
  int cells;
  int mask_at;
  u32 mask;
};

// Every role holds its own, and visits the records in the same order.
class TileQueue {
  static constexpr int kRecords = 2;

  // A record's fields.
  static constexpr int kPlaced = 0;
  static constexpr int kComplete = 8;
  static constexpr int kEmpty = 16;
  static constexpr int kToken = 24;
  static constexpr int kBands = 28;  // none, after the last tile
  static constexpr int kFeatures = 32;
  static constexpr int kCursors = kFeatures + 4 * kTileBands;
  static constexpr int kTokenScales = kCursors + kWarpThreads * sizeof(RowCursor);
  static constexpr int kTerms = kTokenScales + 4 * kMostTileTokens;
  static constexpr int kRecordBytes = kTerms + kTileBands * FeatureTerms::kBytes;

 public:
  static constexpr int kBytes = kRecords * kRecordBytes + 16;

  NULLSKIP_DEVICE explicit TileQueue(u32 memory) : memory_(memory) {}

  // Called by one thread.
  NULLSKIP_DEVICE void initialize() const {
    for (u32 at = memory_; at < hungry(); at += kRecordBytes) {
      ptx::barrier_init(at + kPlaced, kWarpThreads);
      ptx::barrier_init(at + kComplete, kWarpThreads);
      ptx::barrier_init(at + kEmpty, kConsumers + (kLoaders + 1) * kWarpThreads);
    }
    ptx::barrier_init(hungry(), kWarpThreads);
  }

  // The scheduler's whole life.
  NULLSKIP_DEVICE void schedule(const Tiles& tiles, const Cells& weight) {
    for (int tile = static_cast<int>(blockIdx.x); tile < tiles.count; ++taken_) {
      place(tiles, weight, tile);
      ptx::barrier_wait(hungry(), taken_ & 1U);
      if (tiles.counter != nullptr && lane_index() == 0) tile = atomicAdd(tiles.counter, 1);
      tile = __shfl_sync(~0U, tile, 0) + static_cast<int>(gridDim.x);
      ptx::barrier_wait(record(taken_ + 1) + kEmpty, parity(taken_ + 1) ^ 1U);
    }
    if (lane_index() == 0) ptx::store_word(record() + kBands, 0);
    ptx::barrier_arrive(record() + kPlaced);
  }

  // The other warp's whole life.
  NULLSKIP_DEVICE void add_terms(const PartOutput& out) {
    for (; has_tile(); release()) {
      fill_token_scales(out.output.x_scale);
#pragma unroll 1
      for (int band = 0; band < bands(); ++band) terms(band).fill(out.output, out.terms_factor(), feature(band));
      ptx::barrier_arrive(record() + kComplete);
    }
  }

  // Waits for the next tile.
  [[nodiscard]] NULLSKIP_DEVICE bool has_tile() const {
    ptx::barrier_wait(record() + kPlaced, parity(taken_));
    return bands() > 0;
  }

  [[nodiscard]] NULLSKIP_DEVICE int token() const { return uniform(record() + kToken); }
  [[nodiscard]] NULLSKIP_DEVICE int bands() const { return uniform(record() + kBands); }
  [[nodiscard]] NULLSKIP_DEVICE int feature(int band) const { return uniform(record() + kFeatures + 4 * band); }

  [[nodiscard]] NULLSKIP_DEVICE RowCursor cursor() const {
    return std::bit_cast<RowCursor>(ptx::load_vector(record() + kCursors + lane_index() * sizeof(RowCursor)));
  }

  NULLSKIP_DEVICE void ask_for_next() const { ptx::barrier_arrive(hungry()); }

  NULLSKIP_DEVICE void wait_for_terms() const { ptx::barrier_wait(record() + kComplete, parity(taken_)); }
  [[nodiscard]] NULLSKIP_DEVICE u32 token_scales(int first) const { return record() + kTokenScales + 4 * first; }
  [[nodiscard]] NULLSKIP_DEVICE FeatureTerms terms(int band) const {
    return {record() + kTerms + band * FeatureTerms::kBytes};
  }

  NULLSKIP_DEVICE void release() {
    ptx::barrier_arrive(record() + kEmpty);
    ++taken_;
  }

 private:
  static NULLSKIP_DEVICE int uniform(u32 address) {
    return __shfl_sync(~0U, static_cast<int>(ptx::load_word(address)), 0);
  }

  static NULLSKIP_DEVICE u32 parity(u32 tile) { return tile / kRecords & 1U; }
  [[nodiscard]] NULLSKIP_DEVICE u32 record(u32 tile) const { return memory_ + tile % kRecords * kRecordBytes; }
  [[nodiscard]] NULLSKIP_DEVICE u32 record() const { return record(taken_); }
  [[nodiscard]] NULLSKIP_DEVICE u32 hungry() const { return memory_ + kRecords * kRecordBytes; }

  // From a whole row to this CTA's split of it.
  static NULLSKIP_DEVICE void narrow(RowCursor& cursor, const Tiles& tiles) {
    const int first = tiles.first_word();
    const int end = min(first + tiles.split_words, tiles.mask_words);
    cursor.cells = 0;
#pragma unroll 4
    for (int word = 0; word < end; ++word) {
      const int cells = __popc(tiles.masks[cursor.mask_at + word]);
      cursor.cell += word < first ? cells : 0;
      cursor.cells += word < first ? 0 : cells;
    }
  }

  // Lane i stands for the tile's i-th row of cells.
  NULLSKIP_DEVICE void place(const Tiles& tiles, const Cells& weight, int tile) const {
    const int lane = fresh_lane_index();
    const int first_band = tile % tiles.across * tiles.tile_bands;
    const int count = min(tiles.tile_bands, tiles.bands - first_band);
    const int band_rows = kBandRows / weight.height;
    RowCursor cursor{};
    if (const int place = lane / band_rows; place < count) {
      const int band = tiles.order[first_band + place];
      const int index = band * band_rows + lane % band_rows;
      const u32 mask = tiles.masks[index * tiles.mask_words + tiles.first_word()];
      const CellRow row = weight.row(index);
      cursor = {row.first, row.count, index * tiles.mask_words, mask};
      if (tiles.splits > 1) narrow(cursor, tiles);
      if (lane % band_rows == 0)
        ptx::store_word(record() + kFeatures + 4 * place, blockIdx.y * tiles.split_pitch + band * kBandRows);
    }
    ptx::store_vector(record() + kCursors + lane * sizeof(RowCursor), std::bit_cast<uint4>(cursor));
    if (lane == 0) {
      ptx::store_word(record() + kToken, tile / tiles.across * tiles.width);
      ptx::store_word(record() + kBands, count);
    }
    ptx::barrier_arrive(record() + kPlaced);
  }

  NULLSKIP_DEVICE void fill_token_scales(const MatrixView& x_scale) const {
    const int first = token() + lane_index();
    float scales[kMostTileTokens / kWarpThreads];
#pragma unroll
    for (int i = 0; i < kMostTileTokens; i += kWarpThreads) {
      const bool given = x_scale.data != nullptr && first + i < x_scale.rows;
      scales[i / kWarpThreads] =
          given ? static_cast<const float*>(x_scale.data)[(first + i) * x_scale.row_stride] : 1.0F;
    }
#pragma unroll
    for (int i = 0; i < kMostTileTokens; i += kWarpThreads) {
      ptx::store_float(token_scales(i + lane_index()), scales[i / kWarpThreads]);
    }
  }

  u32 memory_;
  u32 taken_ = 0;
};

}  // namespace nullskip::cuda::block
