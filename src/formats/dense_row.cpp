#include "formats/dense_row.h"

#include "formats/block_layout.h"
#include "formats/semi_strip.h"
#include "formats/unstructured_rows.h"

namespace nullskip {

std::vector<float> dense_row(const WeightView& weight, std::int64_t row) {
  std::vector<float> values(weight.format.in);
  const auto put = [&](std::int64_t column, float value) {
    if (column < weight.format.in) values[column] = value;
  };
  if (weight.format.pattern == Pattern::semi) {
    const semi::Strips strips(weight);
    for (std::int64_t index = 0; index < strips.geometry().strips(); ++index) {
      const semi::Strip strip = strips.read(row, index);
      for (int slot = 0; slot < semi::kStripSlots; ++slot) {
        put(index * semi::kStripColumns + strip.column(slot), strip.values[slot]);
      }
    }
  } else if (weight.format.pattern == Pattern::block) {
    const block::Blocks blocks(weight);
    const auto [rows, cols] = weight.format.block;
    const block::RowBlocks stored = blocks.row(row / rows);
    for (std::int64_t index = 0; index < stored.count; ++index) {
      const std::int64_t first = std::int64_t{blocks.columns()[stored.first + index]} * cols;
      for (int column = 0; column < cols; ++column) {
        put(first + column, blocks.value(stored, index, static_cast<int>(row % rows), column));
      }
    }
  } else {
    unstructured::each_non_zero(unstructured::Entries(weight), row, put);
  }
  return values;
}

}  // namespace nullskip
