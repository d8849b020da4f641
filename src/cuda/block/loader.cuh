// The warps that fill the block prefill kernel's ring. They find a tile's steps by merging the masks of its rows of
// cells.
//
// Loading a step is a chain of some 900 cycles, which is longer than small cells take to multiply. So each warp walks
// all steps, and they take turns to load them.
#pragma once

#include "cuda/block/step.cuh"
#include "cuda/byte_ring.cuh"
#include "cuda/ptx/copy.cuh"

namespace nullskip::cuda::block {

template <class Product>
class Loader {
 public:
  NULLSKIP_DEVICE Loader(const ByteRingProducer& ring, u32 data, const StepX& x, const Cells& weight,
                         const Tiles& tiles, u32 turn)
      : ring_(ring), data_(data), x_(x), weight_(weight), tiles_(tiles), turn_(turn) {}

  // A loader's whole life. Lane i walks the masks of the tile's i-th row of cells, one word ahead.
  NULLSKIP_DEVICE void run(TileQueue& queue) {
    constexpr int kWordSteps = nullskip::block::kWordStrips / Product::kStepStrips;
    constexpr u32 kStepMask = (1U << Product::kStepStrips) - 1;
    for (; queue.has_tile(); queue.release()) {
      const int token = queue.token();
      RowCursor row = queue.cursor();
      int left = __reduce_add_sync(~0U, row.cells);
      bool asked = turn_ != 0;  // the first loader asks for all
      const auto ask_if_little = [&] {
        if (asked || !is_little(left)) return;
        queue.ask_for_next();
        asked = true;
      };
      ask_if_little();
      if (left == 0) pass_empty_step();
      for (int word = tiles_.first_word(); left > 0; ++word) {
        const u32 next = row.cells > __popc(row.mask) ? tiles_.masks[row.mask_at + word + 1] : 0;
        for (u32 strips = __reduce_or_sync(~0U, row.mask); strips != 0;) {
          const int step = static_cast<u32>(__ffs(static_cast<int>(strips)) - 1) / Product::kStepStrips;
          strips &= ~(kStepMask << step * Product::kStepStrips);
          pass_step(token, word * kWordSteps + step, row.mask >> step * Product::kStepStrips & kStepMask, row, left);
          ask_if_little();
        }
        row.mask = next;
      }
    }
  }

 private:
  // Whether so many cells load in about the time that the scheduler needs for the next tile.
  static constexpr bool is_little(int cells) { return cells <= (64 << 10) / Product::kCellBytes; }

  [[nodiscard]] NULLSKIP_DEVICE bool is_my_turn() const { return ring_.step() % kLoaders == turn_; }

  NULLSKIP_DEVICE void write_note(u32 strips, u32 cells, u32 data, bool last) const {
    const int band = lane_index() / Product::kBandCellRows;
    if (lane_index() % Product::kBandCellRows == 0 && band < kConsumerGroups)
      ptx::store_word(ring_.note() + Note::kCells + 4 * band, cells);
    if (lane_index() < Note::kData) ptx::store_byte(ring_.note() + Note::kStrips + lane_index(), strips);
    if (lane_index() == 0) ptx::store_word(ring_.note() + Note::kData, data + (last ? 1 : 0));
  }

  NULLSKIP_DEVICE void pass_empty_step() {
    if (is_my_turn()) {
      ring_.reserve(0);
      write_note(0, data_, data_, true);
      ring_.open(0);
    } else {
      ring_.skip(0);
    }
    ring_.advance();
  }

  NULLSKIP_DEVICE void pass_step(int token, int step, u32 strips, RowCursor& row, int& left) {
    const int mine = __popc(strips);
    const int all = __reduce_add_sync(~0U, mine);
    const int bytes = x_.room + Product::kScaleBytes + all * Product::kCellBytes;
    left -= all;
    if (is_my_turn()) {
      load(token, step, strips, row.cell, bytes, left == 0);
    } else {
      ring_.skip(bytes);
    }
    ring_.advance();
    row.cell += mine;
    row.cells -= mine;
  }

  NULLSKIP_DEVICE void load(int token, int step, u32 strips, u32 first_cell, int bytes, bool last) {
    const int lane = lane_index();
    const int mine = __popc(strips);
    int through_mine = mine;
#pragma unroll
    for (int distance = 1; distance < Product::kBands * Product::kBandCellRows; distance *= 2) {
      const int before = __shfl_up_sync(~0U, through_mine, distance);
      if (lane >= distance) through_mine += before;
    }

    const int cells_at = x_.room + Product::kScaleBytes;
    const u32 data = data_ + ring_.reserve(bytes);
    const u32 cells = data + cells_at + (through_mine - mine) * Product::kCellBytes;
    write_note(strips, cells, data, last);
    ring_.open(mine * Product::kCellBytes + (lane == 0 ? x_.bytes + Product::kScaleBytes : 0));
    __syncwarp();
    if (ptx::elect_one()) load_x(data, token, step);
    if (mine > 0) {
      ptx::bulk_load<ptx::Reuse::likely>(cells, weight_.values + u64{first_cell} * Product::kCellBytes,
                                         mine * Product::kCellBytes, ring_.full());
    }
    __syncwarp();
  }

  NULLSKIP_DEVICE void load_x(u32 to, int token, int step) const {
    if constexpr (Product::kGroupScaled) {
      ptx::box_load(to + x_.room, x_.scale_map, step * kStepGroups, token, ring_.full());
    }
    if (!x_.feature_major) return ptx::box_load(to, x_.map, token, step * Product::kStepColumns, ring_.full());
#pragma unroll 1
    for (int at = 0; at < x_.bytes; at += kPartXBytes) {
      ptx::box_load(to + at, x_.map, step * Product::kStepColumns, token + at / kBoxRowBytes, ring_.full());
    }
  }

  ByteRingProducer ring_;
  u32 data_;
  const StepX& x_;
  const Cells& weight_;
  const Tiles& tiles_;
  u32 turn_;
};

}  // namespace nullskip::cuda::block
