// The blocks' side of the sm80 pipeline (ampere/pipeline.cuh): how a step lies in a slot, and how it is multiplied.
//
// A step is the next cells that one row stores, wherever their columns are: four, or eight for an 8-bit x. Their inputs
// are gathered into 128 bytes of each token, so the product is a dense one, and cells that are not stored never appear.
// After x, a slot holds the cells as [16 bytes of columns][64 rows][those bytes]; lower ones leave rows unused.
#pragma once

#include "cuda/ampere/x_rows.cuh"
#include "cuda/block/cells.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace nullskip::cuda::block::sm80 {

using ampere::kPanelRows;
using ampere::kRowBytes;
using ampere::kTokenPanelBytes;
using ampere::kVectorBytes;

constexpr int step_cells(int x_bytes) { return kRowBytes / x_bytes / kStripColumns; }

template <class W, class X, class Shape>
class Steps {
  using Operand = ampere::OperandOf<X>;
  static constexpr int kCells = step_cells(sizeof(X));
  static constexpr int kChunks = kCells * sizeof(W);
  static constexpr int kChunkPitch = kBandRows * kChunkBytes;
  static constexpr int kXBytes = Shape::kTokens * kRowBytes;
  static_assert(Shape::kWarpFeatures == kBandRows && Shape::kFeatures == kBandRows && Shape::kTokenPanels % 2 == 0);

 public:
  static constexpr int kSlices = 4;  // of 32 bytes of each token
  static constexpr int kSlotBytes = kXBytes + kChunks * kChunkPitch;

  struct Slice {
    u32 cells[Shape::kPanels][4];
    u32 x[Shape::kTokenPanels / 2][4];  // two registers of one panel, and two of the next
  };
  using Operands = Slice[2];  // which take turns

  NULLSKIP_DEVICE Steps(const ampere::XRows& x, const Cells& weight, const CellRow& row, int token)
      : x_(x, token),
        weight_(weight),
        columns_(weight.columns + row.first_block),
        values_(weight.values + (u64{row.first} * sizeof(W) + my_chunk()) * weight.height * kChunkBytes +
                my_row() * kChunkBytes),
        count_(row.count) {
    look_ahead();
  }

  [[nodiscard]] NULLSKIP_DEVICE int count() const { return ceil_div(count_, kCells); }

  NULLSKIP_DEVICE void load(u32 slot) {
    constexpr int kPassChunks = Shape::kThreads / kBandRows;
    const int chunks = (count_ - first_) * static_cast<int>(sizeof(W)) - my_chunk();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kPassChunks, values_ += kPassChunks * weight_.height * kChunkBytes) {
      if (my_row() < weight_.height)
        ptx::copy_vector(slot + kXBytes + chunk * kChunkPitch + Shape::thread() * kChunkBytes, values_, chunk < chunks);
    }
    const u32 strip = block_column_ * weight_.block_width + my_cell() % weight_.block_width;
    x_.load(slot, static_cast<int>(strip * sizeof(X) + x_.vector() % sizeof(X)) * kVectorBytes, my_cell() < count_);
    first_ += kCells;
    look_ahead();
  }

  NULLSKIP_DEVICE void read(Operands& operands, u32 slot, int slice) const {
    Slice& to = operands[slice % 2];
    const int lane = lane_index();
    const u32 x = ampere::x_offset(Shape::warp_token() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int pair = 0; pair < Shape::kTokenPanels / 2; ++pair)
      ptx::load_matrices(to.x[pair], slot + 2 * pair * kTokenPanelBytes + (x ^ 2 * slice * kVectorBytes));
    const u32 cells = slot + kXBytes + slice * (kChunks / kSlices) * kChunkPitch;
    for_each_panel([&](int panel) {
      const u32 rows = cells + panel * kPanelRows * kChunkBytes;
      if constexpr (std::is_same_v<W, X>) {
        ptx::load_matrices(to.cells[panel], rows + lane / 16 * kChunkPitch + lane % 16 * kChunkBytes);
      } else {
        const u32 mine = rows + lane / 4 * kChunkBytes + lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          to.cells[panel][i] = ptx::load_half_word(mine + i % 2 * 8 * kChunkBytes + i / 2 * 8);
      }
    });
  }

  template <class Sums>
  NULLSKIP_DEVICE void multiply(Sums& sums, const Operands& operands, int slice) const {
    if constexpr (std::is_same_v<X, Operand>) {
      multiply_slice<W>(sums, operands[slice % 2]);
    } else {
      multiply_slice<Operand>(sums, widened(operands[slice % 2], 0));
      multiply_slice<Operand>(sums, widened(operands[slice % 2], 1));
    }
  }

 private:
  // This thread copies one row of some chunks, and the inputs of one cell.
  static NULLSKIP_DEVICE int my_row() { return Shape::thread() % kBandRows; }
  static NULLSKIP_DEVICE int my_chunk() { return Shape::thread() / kBandRows; }
  [[nodiscard]] NULLSKIP_DEVICE int my_cell() const { return first_ + x_.vector() / static_cast<int>(sizeof(X)); }

  // Nothing is computed from this load until the next step, so no warp waits for it.
  NULLSKIP_DEVICE void look_ahead() {
    if (my_cell() < count_) block_column_ = columns_[my_cell() / weight_.block_width];
  }

  template <class Body>
  NULLSKIP_DEVICE void for_each_panel(Body body) const {
    body(0);
    if (weight_.height == kPanelRows) return;
    body(1);
    if (weight_.height == 2 * kPanelRows) return;
    body(2);
    body(3);
  }

  // One of a slice's two cells of e4m3. A lane's four inputs are not those that mma assigns to it, but they are the
  // same on both sides, and a dense product takes its inputs in any order.
  static NULLSKIP_DEVICE Slice widened(const Slice& codes, int cell) {
    Slice wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel)
        wide.cells[panel][i] = ptx::widen_code_pair<W, Operand>(codes.cells[panel][2 * cell + i % 2], i / 2 * 2);
#pragma unroll
      for (int pair = 0; pair < Shape::kTokenPanels / 2; ++pair)
        wide.x[pair][i] = ptx::widen_code_pair<X, Operand>(codes.x[pair][i / 2 * 2 + cell], i % 2 * 2);
    }
    return wide;
  }

  template <class Stored, class Sums>
  NULLSKIP_DEVICE void multiply_slice(Sums& sums, Slice operands) const {
    for_each_panel([&](int panel) {
      ampere::widen_pairs<Stored, Operand>(operands.cells[panel]);
#pragma unroll
      for (int i = 0; i < Shape::kTokenPanels; ++i) {
        const u32 x[] = {operands.x[i / 2][i % 2 * 2], operands.x[i / 2][i % 2 * 2 + 1]};
        ptx::mma<Operand>(sums[panel][i], operands.cells[panel], x);
      }
    });
  }

  ampere::XLoader<Shape> x_;
  const Cells& weight_;
  const std::int32_t* columns_;  // of the row's blocks
  const std::byte* values_;      // this thread's next
  int count_;
  int first_ = 0;         // the next step's first cell
  u32 block_column_ = 0;  // of my_cell()
};

}  // namespace nullskip::cuda::block::sm80
