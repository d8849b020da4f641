// What the Hopper 2:4 kernels multiply, and how a step of that lies in a ring slot.
//
// A slot holds x as swizzled boxes of [tokens][128 bytes], and then for each band the weight's tiles for those inputs.
#pragma once

#include <type_traits>

#include "core/kernel.h"
#include "cuda/cost.h"
#include "cuda/device.h"
#include "cuda/ring.cuh"
#include "cuda/schedule.h"
#include "cuda/tensor_cores.h"
#include "cuda/tensor_map.h"
#include "cuda/tile.cuh"
#include "formats/semi_layout.h"

namespace nullskip::cuda::semi {

using nullskip::semi::kTileColumns;
using nullskip::semi::kTileRows;
static_assert(kTileRows == kBandFeatures && kTileColumns == kBoxColumns);

// How the weight meets x.
enum class Mode : std::uint8_t {
  direct,    // both have one type, and wgmma reads them as they lie
  promoted,  // the same for e4m3, with the tensor cores' narrow sums added to float32 ones every two steps
  widened,   // codes of either type become x's 16-bit type in registers
};

template <class X, Mode How, class TileOf, int Boxes = 1>
struct Step {
  using Input = X;
  using Tile = TileOf;
  using Sum = SumOf<X>;
  using Sums = typename Tile::template SumsOf<Sum>;
  static constexpr Mode kMode = How;
  static constexpr bool kScaled = sizeof(X) == 1 || How == Mode::widened;  // whether the weight is codes

  static constexpr int kBoxes = Boxes;
  static constexpr int kBoxBytes = Tile::kTokens * kBoxRowBytes;
  static constexpr int kXBytes = Boxes * kBoxBytes;
  static constexpr int kColumns = Boxes * kBoxRowBytes / sizeof(X);
  static constexpr int kSlices = 2 * Boxes;  // a wgmma takes 64 bytes of each token

  static constexpr int kTiles = kColumns / kTileColumns;  // of a band
  static constexpr int kTileValueBytes = kTileRows * kTileColumns / 2 * (kScaled ? 1 : 2);
  static constexpr int kTileBytes = kTileValueBytes + kGroupThreads * 4;
  static constexpr int kBandBytes = kTiles * kTileBytes;
  static constexpr int kWeightBytes = Tile::kBands * kBandBytes;
  static constexpr int kSlotBytes = round_up(kXBytes + kWeightBytes, kSlotAlignment);
  static_assert(kTiles <= (kScaled ? 2 : 1));  // which the layout pads a row to
};

// Calls body(a value of x's type, the mode as a constant), for a problem that supports_hopper takes.
template <bool MayAccumulateFast, class Body>
auto with_mode(const Problem& problem, Body body) {
  using Direct = std::integral_constant<Mode, Mode::direct>;
  const Format& format = problem.weight.format;
  if (problem.x.dtype == DType::int8) return body(std::int8_t{}, Direct{});
  if (problem.x.dtype == DType::float8_e4m3fn) {
    if constexpr (MayAccumulateFast) {
      if (format.fast_accum) return body(Float8{}, Direct{});
    }
    return body(Float8{}, std::integral_constant<Mode, Mode::promoted>{});
  }
  return with_16_bit_type(problem.x.dtype, [&](auto x) {
    return is_float(format.dtype) ? body(x, Direct{}) : body(x, std::integral_constant<Mode, Mode::widened>{});
  });
}

// A weight in Layout::cuda.
struct WeightTiles {
  const std::byte* data;
  int bands;
  int steps;
  int band_bytes;
  bool is_int8;

  WeightTiles(const Problem& problem, int step_columns)
      : data(static_cast<const std::byte*>(problem.weight.data)),
        bands(ceil_div(static_cast<int>(problem.out()), kTileRows)),
        steps(ceil_div(static_cast<int>(problem.in()), step_columns)),
        band_bytes(static_cast<int>(nullskip::semi::Geometry(problem.weight.format).strips_end() / bands)),
        is_int8(problem.weight.format.dtype == DType::int8) {}

  [[nodiscard]] std::int64_t bytes() const { return std::int64_t{bands} * band_bytes; }
  [[nodiscard]] double read_us() const { return static_cast<double>(bytes()) / kDramBytesPerUs; }

  // A band past the last reads the last again; the epilogue drops its sums.
  template <class Step>
  [[nodiscard]] NULLSKIP_DEVICE const std::byte* at(const Placement& where, int band, int step) const {
    return data + std::int64_t{min(where.feature / kBandFeatures + band, bands - 1)} * band_bytes +
           step * Step::kBandBytes;
  }
};

inline const char* supports_hopper(const Problem& problem) {
  if (device_info(problem.device().index).capability != 90) return "it needs compute capability 9.0";
  return supports_tensor_cores(problem);
}

}  // namespace nullskip::cuda::semi
