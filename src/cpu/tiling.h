// The schedule that all CPU kernels share. The features are cut into shares of equally many stored values, and the
// tokens into equal parts. Each worker takes the next free pair, and cuts it into tiles if it is too wide for one.
//
// A worker computes a tile alone, in scratch memory of its own: it widens a block of x's columns, adds that block's
// products to the tile's sums, goes on to the next block, and at last applies the epilogue. So there is no barrier, the
// workspace depends on neither `tokens` nor `in`, and the thread count never changes the order of a sum.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/kernel.h"

namespace nullskip::cpu {

inline constexpr std::int64_t kCacheLine = 64;

struct Range {
  std::int64_t first;
  std::int64_t count;

  [[nodiscard]] std::int64_t end() const { return first + count; }

  // At most `most` elements, from `start` on.
  [[nodiscard]] Range part(std::int64_t start, std::int64_t most) const {
    return {start, std::min(most, end() - start)};
  }
};

// Some features of one token. An absent view stays so.
template <class Void>
BasicMatrixView<Void> window(BasicMatrixView<Void> view, std::int64_t token, Range features) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (view.data == nullptr) return view;
  const std::int64_t first = token * view.row_stride + features.first * view.col_stride;
  view.data = static_cast<Byte*>(view.data) + first * size_of(view.dtype);
  view.rows = 1;
  view.cols = features.count;
  return view;
}

// A tile's features start at a multiple of this, and its scratch is padded to one. So it starts a group of scales.
inline constexpr std::int64_t kFeatureMultiple = 64;
static_assert(kFeatureMultiple % kScaleGroup == 0);

// A block's columns start at a multiple of this, and its scratch is padded to one.
inline constexpr std::int64_t kColumnMultiple = 16;

// Both buffers are aligned to cache lines, and have room for the tokens padded to the kernel's multiple.
struct Tile {
  Range tokens;
  Range features;
  float* x;     // one block of columns
  float* sums;  // zeros
};

struct TiledKernel {
  std::int64_t token_multiple;
  std::int64_t tile_tokens;  // these three are upper bounds
  std::int64_t tile_features;
  std::int64_t block_columns;
  std::int64_t spare_floats = 0;        // after a block of x, for a kernel that loads more than it uses
  double (*serial_us)(const Problem&);  // the estimate for one thread
  void (*compute)(const Problem&, const Tile&);
  std::int64_t (*values_before)(const Problem&, std::int64_t feature) = nullptr;  // null if all rows store as many
};

class Tiling {
 public:
  Tiling(const TiledKernel& kernel, const Problem& problem);

  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] double estimated_us() const;
  void run(const Context& context) const;

  [[nodiscard]] std::int64_t shares() const { return shares_; }
  [[nodiscard]] std::int64_t share_start(std::int64_t share) const;  // its first feature

 private:
  [[nodiscard]] std::int64_t x_floats() const;
  [[nodiscard]] std::int64_t scratch_floats() const { return x_floats() + tokens_ * features_; }
  [[nodiscard]] bool balances() const { return workers_ > 1 && kernel_.values_before != nullptr; }

  const TiledKernel& kernel_;
  const Problem& problem_;
  double serial_us_;
  std::int64_t workers_ = 0;
  std::int64_t shares_ = 0;
  std::int64_t tokens_ = 0;  // of a whole tile
  std::int64_t features_ = 0;
};

// The row of the kernel table for a tiled kernel.
template <const TiledKernel& kKernel>
constexpr Kernel tiled_row(const char* name, Pattern pattern, const char* (*supports)(const Problem&)) {
  return {name,
          pattern,
          DeviceKind::cpu,
          supports,
          [](const Problem& problem) { return Tiling(kKernel, problem).workspace_bytes(); },
          [](const Problem& problem) { return Tiling(kKernel, problem).estimated_us(); },
          [](const Problem& problem, const Context& context) { Tiling(kKernel, problem).run(context); }};
}

// If so, a tile's sums hold the bits of int32s.
inline bool has_integer_sums(const Problem& problem) {
  return problem.x.dtype == DType::int8 && problem.group_scales.x.data == nullptr;
}

// The weights that a dense product would hold, in millions: what the estimates scale with.
inline double million_weights(const Problem& problem) {
  return 1e-6 * static_cast<double>(problem.out() * problem.in());
}

}  // namespace nullskip::cpu
