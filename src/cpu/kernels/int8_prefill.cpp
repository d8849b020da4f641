// int8 × int8 for many tokens, with integer dot products, which never saturate here.
//
// A word holds the codes of kWordCodes neighbouring columns. x is staged as [word][token], and 16 rows of the weight
// become a dense panel of words (dense_panel.h). For 2:4 half of its codes are zeros, which still beats floats: rows
// then share their loads of x.
#include "cpu/kernels/block_panels.h"
#include "cpu/kernels/cost.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/views.h"
#include "cpu/semi_panels.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

constexpr int kCodeBits = 32 / kWordCodes;
constexpr std::uint32_t kCodeMask = (1U << kCodeBits) - 1;
constexpr int kVectorCodes = kLanes * kWordCodes;
constexpr std::int64_t kSemiWords = 64;  // in a block of columns. All of these are read, so they must stay in L1
constexpr std::int64_t kBlockWords = 256;

static_assert(kDenseRows == semi::kPanelRows);

NULLSKIP_INLINE Words load_inputs_at(const MatrixView& x, std::int64_t token, std::int64_t column) {
  if (token >= x.rows) return all(kZeroInputs);
  const std::int8_t* from = static_cast<const std::int8_t*>(x.data) + token * x.row_stride + column * x.col_stride;
  if (x.col_stride == 1 && column + kVectorCodes <= x.cols) return load_inputs(from);
  std::int8_t codes[kVectorCodes] = {};
  for (int i = 0; i < kVectorCodes && column + i < x.cols; ++i) codes[i] = from[i * x.col_stride];
  return load_inputs(codes);
}

void stage_words(const MatrixView x, const Tile& tile, Range columns) {
  const std::int64_t pitch = token_pitch(tile);
  for (std::int64_t token = 0; token < pitch; token += kLanes) {
    for (std::int64_t column = 0; column < columns.count; column += kVectorCodes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        block[i] = bits_as<Floats>(load_inputs_at(x, tile.tokens.first + token + i, columns.first + column));
      }
      store_transposed(block, tile.x + column / kWordCodes * pitch + token, pitch);
    }
  }
}

NULLSKIP_INLINE Words load_codes(const std::int8_t* from) { return bits_as<Words>(load_integers(from)) & kCodeMask; }

// Where x is held with an offset, a row's totals start from minus what that adds.
void cancel_offset(DensePanel<std::uint32_t>& panel) {
  for (int row = 0; kZeroInputs != 0 && row < kDenseRows; row += kLanes) {
    Words excess = {};
    for (std::int64_t i = 0; i < panel.columns; ++i) {
      excess += fma(all(kZeroInputs), load_bits<Words>(panel.values + i * kDenseRows + row), Words{});
    }
    store_bits(panel.first_totals + row, -excess);
  }
}

// Spreads the two codes of each group over the words of its four columns.
void expand(Panel<std::int8_t> from, std::int64_t strips, std::uint32_t* buffer) {
  constexpr int kGroupWords = semi::kGroupColumns / kWordCodes;
  for (int row = 0; row < kDenseRows; row += kLanes) {
    std::int64_t word = 0;
    for (std::int64_t strip = 0; strip < strips; ++strip) {
      auto places = bits_as<Words>(load_integers(from.places + strip * kDenseRows + row));
      NULLSKIP_UNROLL
      for (int slot = 0; slot < semi::kStripSlots; slot += 2) {
        Words words[kGroupWords] = {};
        NULLSKIP_UNROLL
        for (int i = 0; i < 2; ++i, places >>= 2) {
          const Words codes = load_codes(from.values + strip * kPanelStripValues + (slot + i) * kDenseRows + row);
          const Words placed = codes << (places % kWordCodes * kCodeBits);
          NULLSKIP_UNROLL
          for (std::uint32_t w = 0; w < kGroupWords; ++w) words[w] |= places % 4 / kWordCodes == w ? placed : Words{};
        }
        NULLSKIP_UNROLL
        for (const Words& each : words) store_bits(buffer + word++ * kDenseRows + row, each);
      }
    }
  }
}

void multiply_semi(const Problem& problem, const Tile& tile) {
  const Panels<std::int8_t> weight(problem.weight);
  alignas(kCacheLine) std::uint32_t buffer[kSemiWords * kDenseRows];
  std::int32_t offsets[kSemiWords];
  for (int i = 0; i < kSemiWords; ++i) offsets[i] = static_cast<std::int32_t>(i * token_pitch(tile));
  for (std::int64_t column = 0; column < problem.in(); column += kSemiWords * kWordCodes) {
    const Range columns = block_at(problem, column, kSemiWords * kWordCodes);
    const std::int64_t strips = columns.count / semi::kStripColumns;
    stage_words(problem.x, tile, columns);
    DensePanel<std::uint32_t> panel{buffer, kDenseRows, offsets, columns.count / kWordCodes};
    for (std::int64_t row = tile.features.first; row < tile.features.end(); row += kDenseRows) {
      const Panel<std::int8_t> next = weight.at(row + kDenseRows, column);
      Upcoming upcoming{next.values, 2 * kWordCodes};
      prefetch<Cache::l1>(next.places, 0, strips * kDenseRows * semi::kPlacesBytes);
      expand(weight.at(row, column), strips, buffer);
      cancel_offset(panel);
      multiply_panel(panel, tile, {row, kDenseRows}, true, upcoming);
    }
  }
  finish_transposed(problem, tile);
}

// For multiply_blocks. A word never straddles two blocks, and past the weight's edge a block holds zeros.
template <std::int64_t kWords>
struct InWords {
  using Stored = std::int8_t;
  using Value = std::uint32_t;
  static constexpr int kStoredInValue = kWordCodes;
  static constexpr std::int64_t kPanelColumns = kWords;

  static void stage(const Problem& problem, const Tile& tile, Range columns, float* scales) {
    stage_words(problem.x, tile, columns);
    for (std::int64_t token = 0; !has_integer_sums(problem) && token < token_pitch(tile); token += kLanes) {
      const MatrixView groups = transposed(problem.group_scales.x);
      store_vector(scales + token, load_vector(groups, columns.first / kScaleGroup, tile.tokens.first + token));
    }
  }

  static void fill(const Patch& patch, std::int64_t row, Value* buffer, DensePanel<Value>& panel) {
    ColumnReader<Stored> read(patch, row);
    for (std::int64_t word = 0, end = panel.columns; word < end; ++word, buffer += kDenseRows) {
      Words words[kDenseRows / kLanes] = {};
      NULLSKIP_UNROLL
      for (int i = 0; i < kWordCodes; ++i) {
        const Stored* from = read(word * kWordCodes + i);
        NULLSKIP_UNROLL
        for (int v = 0; v < kDenseRows / kLanes; ++v) words[v] |= load_codes(from + v * kLanes) << (i * kCodeBits);
      }
      NULLSKIP_UNROLL
      for (int v = 0; v < kDenseRows / kLanes; ++v) store_bits(buffer + v * kLanes, words[v]);
    }
    cancel_offset(panel);
  }
};

// With scales for groups of x, each group is a block of columns.
void multiply_any_blocks(const Problem& problem, const Tile& tile) {
  if (has_integer_sums(problem)) return multiply_blocks<InWords<kBlockWords>>(problem, tile);
  multiply_blocks<InWords<kScaleGroup / kWordCodes>>(problem, tile);
}

constexpr double kWordCycles = kLevel == Level::avx512 ? 0.6 : 0.8;

double semi_us(const Problem& problem) {
  const double us = TokenVectors(problem, kSemiInt8Prefill).us(3.0 / kLanes, kWordCycles / kWordCodes);
  return call_us(problem, kSemiInt8Prefill, million_weights(problem) * us);
}

double block_us(const Problem& problem) {
  const TokenVectors tokens(problem, kBlockInt8Prefill);
  return call_us(problem, kBlockInt8Prefill,
                 million_block_values(problem, kDenseRows) * tokens.us(3.0 / kLanes, 0) +
                     million_block_values(problem, 1) * tokens.us(0, kWordCycles / kWordCodes));
}

}  // namespace

constexpr TiledKernel kSemiInt8Prefill{.token_multiple = kLanes,
                                       .tile_tokens = kDenseTileTokens,
                                       .tile_features = 1024,
                                       .block_columns = kSemiWords,
                                       .serial_us = semi_us,
                                       .compute = multiply_semi};

constexpr TiledKernel kBlockInt8Prefill{.token_multiple = kLanes,
                                        .tile_tokens = kDenseTileTokens,
                                        .tile_features = 1024,
                                        .block_columns = kBlockWords,
                                        .serial_us = block_us,
                                        .compute = multiply_any_blocks,
                                        .values_before = block_values_before};

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
