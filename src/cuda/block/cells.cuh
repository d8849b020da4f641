// What the tensor-core block kernels share: the weight as rows of cells (formats/block_layout.h), and the types that
// they take.
#pragma once

#include "core/kernel.h"
#include "cuda/device.h"
#include "cuda/ptx/common.cuh"
#include "cuda/tensor_cores.h"
#include "formats/block_layout.h"

namespace nullskip::cuda::block {

using nullskip::block::Blocks;
using nullskip::block::Geometry;
using nullskip::block::kBandRows;
using nullskip::block::kChunkBytes;
using nullskip::block::kStripColumns;

struct CellRow {
  u32 first;        // among all cells
  int count;        // how many it stores
  int first_block;  // of its block row
};

struct Cells {
  const std::int32_t* starts;
  const std::int32_t* columns;
  const std::byte* values;
  int height;
  u32 block_rows;
  u32 block_height;  // a block's sides, in cells
  u32 block_width;

  explicit Cells(const Blocks& weight)
      : starts(weight.starts()),
        columns(weight.columns()),
        values(weight.values()),
        height(weight.geometry().cell_height()),
        block_rows(static_cast<u32>(weight.geometry().rows())),
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): supports_cells asks for them
        block_height(weight.geometry().block().rows / height),
        block_width(weight.geometry().block().cols / kStripColumns) {}

  [[nodiscard]] NULLSKIP_DEVICE CellRow row(u32 index) const {
    const u32 block_row = index / block_height;
    if (block_row >= block_rows) return {};
    const int first = starts[block_row];
    const u32 count = (starts[block_row + 1] - first) * block_width;
    return {first * block_height * block_width + index % block_height * count, static_cast<int>(count), first};
  }

  // The first input of a row's `index`-th cell.
  [[nodiscard]] NULLSKIP_DEVICE int column(const CellRow& row, u32 index) const {
    const u32 strip = columns[row.first_block + index / block_width] * block_width + index % block_width;
    return static_cast<int>(strip * kStripColumns);
  }
};

inline double value_bytes(const Problem& problem) {
  const Geometry geometry(problem.weight.format);
  return static_cast<double>(geometry.blocks() * geometry.block_bytes());
}

inline const char* supports_cells(const Problem& problem) {
  if (Geometry(problem.weight.format).cell_height() == 0) return "it needs blocks whose sides are multiples of 16";
  return supports_tensor_cores(problem);
}

inline const char* supports_hopper(const Problem& problem) {
  if (device_info(problem.device().index).capability != 90) return "it needs compute capability 9.0";
  return supports_cells(problem);
}

// Calls `body` with a value of the C++ type of an x that supports_cells takes.
template <class Body>
void with_x_type(const Problem& problem, Body body) {
  if (size_of(problem.x.dtype) == 1) return with_code_type(problem.x.dtype, body);
  with_16_bit_type(problem.x.dtype, body);
}

}  // namespace nullskip::cuda::block
