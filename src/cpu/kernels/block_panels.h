// Walks a tile's blocks as dense panels, for floats and for int8 alike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cpu/block_patch.h"
#include "cpu/kernels/dense_panel.h"
#include "cpu/kernels/staging.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

// Gives kDenseRows values at a stored column of a patch, from `row` on. Only at the weight's very end are they copied.
template <class T>
class ColumnReader {
 public:
  ColumnReader(const Patch& patch, std::int64_t row)
      : values_(patch.values<T>() + row),
        pitch_(patch.pitch()),
        rows_(std::min<std::int64_t>(patch.features().count - row, kDenseRows)),
        has_room_(patch.has_room(row + kDenseRows)) {}

  NULLSKIP_INLINE const T* operator()(std::int64_t column) {
    const T* from = values_ + column * pitch_;
    if (has_room_) [[likely]] {
      return from;
    }
    return static_cast<const T*>(std::memcpy(padded_, from, rows_ * sizeof(T)));
  }

 private:
  const T* values_;
  std::int64_t pitch_;
  std::int64_t rows_;
  bool has_room_;
  T padded_[kDenseRows] = {};
};

// The first patch from `feature` on that stores something, or else the tile's last.
inline Patch next_patch(const block::Blocks& weight, const Tile& tile, std::int64_t feature, Range columns) {
  while (true) {
    const Patch patch(weight, tile.features.part(feature, tile.features.count), columns);
    feature = patch.features().end();
    if (!patch.empty() || feature == tile.features.end()) return patch;
  }
}

// `Form` says how the weight's values meet x:
//   Stored, Value                          the weight's type, and a panel's
//   kStoredInValue, kPanelColumns          how many columns make one of a panel, and how many of those a block of x has
//   stage(problem, tile, columns, scales)  fills the tile's x, and any scales that it leaves to the panel
//   fill(patch, row, buffer, panel)        sets the panel's values, in the buffer if need be
// A block of columns in which the tile stores nothing costs only the search.
template <class Form>
void multiply_blocks(const Problem& problem, const Tile& tile) {
  constexpr std::int64_t kBlockColumns = Form::kPanelColumns * Form::kStoredInValue;
  const block::Blocks weight(problem.weight);
  alignas(kCacheLine) typename Form::Value buffer[Form::kPanelColumns * kDenseRows];
  std::int32_t offsets[Form::kPanelColumns];
  alignas(kCacheLine) float scales[kDenseTileTokens];
  for (std::int64_t column = 0; column < problem.in(); column += kBlockColumns) {
    const Range columns =
        Range{0, round_up<std::int64_t>(problem.in(), Form::kStoredInValue)}.part(column, kBlockColumns);
    Patch patch = next_patch(weight, tile, tile.features.first, columns);
    if (!patch.empty()) Form::stage(problem, tile, block_at(problem, column, kBlockColumns), scales);
    for (bool last = false; !last && !patch.empty();) {
      const Range features = patch.features();
      last = features.end() == tile.features.end();
      const Patch next = last ? patch : next_patch(weight, tile, features.end(), columns);
      DensePanel<typename Form::Value> panel{buffer, kDenseRows, offsets, 0, scales};
      for (std::int64_t index = 0; index < patch.runs(); ++index) {
        const Range run = patch.run(index);
        const auto pitch = static_cast<std::int32_t>(token_pitch(tile));
        const auto first = static_cast<std::int32_t>(run.first / Form::kStoredInValue);
        const auto count = static_cast<std::int32_t>(run.count / Form::kStoredInValue);
        for (std::int32_t i = 0; i < count; ++i) offsets[panel.columns + i] = (first + i) * pitch;
        panel.columns += count;
      }
      const std::int64_t next_bytes = next.stored_columns() * next.pitch() * sizeof(typename Form::Stored);
      Upcoming upcoming{next.values<typename Form::Stored>(), ceil_div(4 * next_bytes, features.count * panel.columns)};
      for (std::int64_t row = 0; row < features.count; row += kDenseRows) {
        Form::fill(patch, row, buffer, panel);
        multiply_panel(panel, tile, features.part(features.first + row, kDenseRows), has_integer_sums(problem),
                       upcoming);
      }
      patch = next;
    }
  }
  finish_transposed(problem, tile);
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
