// The block kernels' view of a weight in Layout::cpu.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel.h"
#include "cpu/tiling.h"
#include "formats/block_layout.h"

namespace nullskip::cpu {

// What a weight stores of some columns, for as many of some features as lie in the first one's block row. Blocks are
// column-major and follow each other, so all of its stored columns lie at one pitch.
class Patch {
 public:
  Patch(const block::Blocks& weight, Range features, Range columns) : weight_(&weight), columns_(columns) {
    const BlockShape block = weight.geometry().block();
    const block::RowBlocks stored = weight.row(features.first / block.rows);
    const std::int64_t row = features.first % block.rows;
    features_ = features.part(features.first, block.rows - row);
    const std::int32_t* all = weight.columns() + stored.first;
    begin_ = std::lower_bound(all, all + stored.count, columns.first / block.cols);
    end_ = std::upper_bound(begin_, all + stored.count, (columns.end() - 1) / block.cols);
    if (empty()) return;
    row_values_ = stored.count * weight.geometry().block_values();
    const std::int64_t before = std::max<std::int64_t>(columns.first - std::int64_t{*begin_} * block.cols, 0);
    const std::int64_t after = std::max<std::int64_t>((std::int64_t{end_[-1]} + 1) * block.cols - columns.end(), 0);
    first_value_ = ((begin_ - weight.columns()) * block.cols + before) * block.rows + row;
    stored_columns_ = runs() * block.cols - before - after;
  }

  [[nodiscard]] Range features() const { return features_; }
  [[nodiscard]] bool empty() const { return begin_ == end_; }
  [[nodiscard]] std::int64_t stored_columns() const { return stored_columns_; }

  // Of its first feature and its first stored column, and from one stored column to the next.
  template <class T>
  [[nodiscard]] const T* values() const {
    return reinterpret_cast<const T*>(weight_->values()) + first_value_;
  }
  [[nodiscard]] std::int64_t pitch() const { return weight_->geometry().block().rows; }

  // The next block row stores about as many values for these columns. Each feature of this one is given a piece of
  // stored_columns() of them to prefetch. This is the distance from values() to the piece of the patch's first feature.
  [[nodiscard]] std::int64_t share_of_upcoming() const {
    const std::int64_t row = features_.first % pitch();
    return row_values_ + row * stored_columns_ - row;
  }

  // A run is one block's columns, counted from the patch's first.
  [[nodiscard]] std::int64_t runs() const { return end_ - begin_; }
  [[nodiscard]] Range run(std::int64_t index) const {
    const std::int64_t width = weight_->geometry().block().cols;
    const std::int64_t first = std::max<std::int64_t>(begin_[index] * width - columns_.first, 0);
    return {first, std::min((begin_[index] + 1) * width - columns_.first, columns_.count) - first};
  }

  // Whether `count` values can be read at each of its columns. Those past its features belong to others.
  [[nodiscard]] bool has_room(std::int64_t count) const {
    const block::Geometry& geometry = weight_->geometry();
    return first_value_ + (stored_columns_ - 1) * pitch() + count <= geometry.blocks() * geometry.block_values();
  }

 private:
  const block::Blocks* weight_;
  Range columns_;
  Range features_;
  const std::int32_t* begin_;
  const std::int32_t* end_;
  std::int64_t row_values_ = 0;  // of its whole block row
  std::int64_t first_value_ = 0;
  std::int64_t stored_columns_ = 0;
};

// For TiledKernel.
inline std::int64_t block_values_before(const Problem& problem, std::int64_t feature) {
  if (feature == 0) return 0;
  const block::Blocks weight(problem.weight);
  const BlockShape block = weight.geometry().block();
  const block::RowBlocks stored = weight.row((feature - 1) / block.rows);
  return (stored.first * block.rows + stored.count * ((feature - 1) % block.rows + 1)) * block.cols;
}

// The values that a kernel multiplies for each token, if it takes `rows` at a time. In millions.
inline double million_block_values(const Problem& problem, std::int64_t rows) {
  const Format& format = problem.weight.format;
  return 1e-6 *
         static_cast<double>(format.blocks * format.block.cols * round_up<std::int64_t>(format.block.rows, rows));
}

}  // namespace nullskip::cpu
