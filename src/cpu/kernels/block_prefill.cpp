// Blocks of any shape for many tokens. What a row of blocks stores of some columns is a dense panel, which serves all
// of a tile's tokens (dense_panel.h).
#include <type_traits>

#include "cpu/kernels/block_panels.h"
#include "cpu/kernels/cost.h"
#include "cpu/kernels/rows.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

constexpr std::int64_t kBlockColumns = 256;
static_assert(kBlockColumns <= kExactProducts);

template <class T>
struct InFloats {
  using Stored = T;
  using Value = float;
  static constexpr int kStoredInValue = 1;
  static constexpr std::int64_t kPanelColumns = kBlockColumns;

  static void stage(const Problem& problem, const Tile& tile, Range columns, float* /*scales*/) {
    stage_transposed(problem, tile, columns);
  }

  // A broadcast cannot convert, so narrower values pass through the buffer.
  static void fill(const Patch& patch, std::int64_t row, float* buffer, DensePanel<float>& panel) {
    if constexpr (std::is_same_v<T, float>) {
      panel.values = patch.values<float>() + row;
      panel.pitch = patch.pitch();
    } else {
      ColumnReader<T> read(patch, row);
      for (std::int64_t column = 0, end = panel.columns; column < end; ++column, buffer += kDenseRows) {
        const T* from = read(column);
        NULLSKIP_UNROLL
        for (int i = 0; i < kDenseRows; i += kLanes) store_vector(buffer + i, load_vector(from + i));
      }
    }
  }
};

void compute(const Problem& problem, const Tile& tile) {
  with_value_type(problem.weight.format.dtype, [&]<class T>(T) { multiply_blocks<InFloats<T>>(problem, tile); });
}

double serial_us(const Problem& problem) {
  const TokenVectors tokens(problem, kBlockPrefill);
  const double vector_cycles = problem.weight.format.block.rows < 4 ? 1 : 0.55;
  return call_us(problem, kBlockPrefill,
                 million_block_values(problem, kDenseRows) * tokens.us(0.3 + widening_cycles(problem) / kLanes, 0) +
                     million_block_values(problem, 1) * tokens.us(0.5, vector_cycles));
}

}  // namespace

constexpr TiledKernel kBlockPrefill{.token_multiple = kLanes,
                                    .tile_tokens = kDenseTileTokens,
                                    .tile_features = 1024,
                                    .block_columns = kBlockColumns,
                                    .serial_us = serial_us,
                                    .compute = compute,
                                    .values_before = block_values_before};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
