// Blocks without tensor cores: for any block shape, and for float32 and mixed types.
// Both kernels see a block row as a dense matrix of its stored columns.
#include <algorithm>

#include "cuda/block/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/common.cuh"
#include "formats/block_layout.h"

namespace nullskip::cuda::block {
namespace {

using nullskip::block::Blocks;
using nullskip::block::Geometry;
using nullskip::block::RowBlocks;

struct Arguments {
  MatrixView x;
  Blocks weight;
  Output output;
};

class BlockRow {
 public:
  NULLSKIP_DEVICE BlockRow(const Blocks& weight, int index)
      : weight_(weight), stored_(weight.row(index)), width_(weight.geometry().block().cols) {}

  [[nodiscard]] NULLSKIP_DEVICE int columns() const { return static_cast<int>(stored_.count) * width_; }

  // Which input a stored column meets. In the last block, it may lie beyond x.
  [[nodiscard]] NULLSKIP_DEVICE int input(int column) const {
    return weight_.columns()[stored_.first + column / width_] * width_ + column % width_;
  }

  [[nodiscard]] NULLSKIP_DEVICE float value(int row, int column) const {
    return weight_.value(stored_, column / width_, row, column % width_);
  }

 private:
  const Blocks& weight_;
  RowBlocks stored_;
  int width_;
};

template <class T>
NULLSKIP_DEVICE SumOf<T> load_x(const MatrixView& x, std::int64_t token, int input) {
  if (token >= x.rows || input >= x.cols) return 0;
  return static_cast<SumOf<T>>(to_float(static_cast<const T*>(x.data)[token * x.row_stride + input * x.col_stride]));
}

// Few tokens, or flat blocks: a warp takes one feature of 8 tokens.
constexpr int kDecodeFeatures = 8;
constexpr int kDecodeTokens = 8;

template <class T>
__global__ void __launch_bounds__(kDecodeFeatures* kWarpThreads)
    plain_decode_kernel(const __grid_constant__ Arguments args, unsigned feature_tiles) {
  const int feature = static_cast<int>(blockIdx.x % feature_tiles) * kDecodeFeatures + thread_index() / kWarpThreads;
  const std::int64_t first_token = std::int64_t{blockIdx.x / feature_tiles} * kDecodeTokens;
  if (feature >= args.output.y.cols) return;
  const int height = args.weight.geometry().block().rows;
  const BlockRow row(args.weight, feature / height);

  SumOf<T> sums[kDecodeTokens] = {};
  for (int column = lane_index(); column < row.columns(); column += kWarpThreads) {
    const int input = row.input(column);
    const auto value = static_cast<SumOf<T>>(row.value(feature % height, column));
#pragma unroll
    for (int i = 0; i < kDecodeTokens; ++i) sums[i] += value * load_x<T>(args.x, first_token + i, input);
  }

  SumOf<T> mine = 0;
#pragma unroll
  for (int i = 0; i < kDecodeTokens; ++i) {
    for (int distance = 1; distance < kWarpThreads; distance *= 2) sums[i] += __shfl_xor_sync(~0U, sums[i], distance);
    if (lane_index() == i) mine = sums[i];
  }
  if (lane_index() < kDecodeTokens && first_token + lane_index() < args.x.rows) {
    args.output.finish(first_token + lane_index(), feature, mine);
  }
}

// Many tokens: a CTA takes up to 32 features of one block row x 128 tokens, and a thread 4 x 4 of them.
constexpr int kSide = 32;
constexpr int kPrefillTokens = 128;
constexpr int kPrefillWarps = 8;

template <class T>
__global__ void __launch_bounds__(kPrefillWarps* kWarpThreads, 2)
    plain_prefill_kernel(const __grid_constant__ Arguments args, unsigned feature_tiles) {
  using Sum = SumOf<T>;
  __shared__ alignas(16) Sum weights[kSide][kSide + 4];  // [column][feature]
  __shared__ Sum inputs[kPrefillTokens][kSide + 1];
  const int height = args.weight.geometry().block().rows;
  const int tile = static_cast<int>(blockIdx.x % feature_tiles);
  const int block_row = tile / ceil_div(height, kSide);
  const int first_row = tile % ceil_div(height, kSide) * kSide;
  const std::int64_t first_token = std::int64_t{blockIdx.x / feature_tiles} * kPrefillTokens;
  const BlockRow row(args.weight, block_row);
  const int lane = lane_index();
  const int warp = thread_index() / kWarpThreads;
  const int my_row = thread_index() % 8 * 4;
  const int my_token = thread_index() / 8 * 4;

  Sum sums[4][4] = {};
  for (int column = lane; column - lane < row.columns(); column += kSide) {
    const bool stored = column < row.columns();
    const int input = stored ? row.input(column) : static_cast<int>(args.x.cols);
    __syncthreads();
    for (int i = warp; i < kSide; i += kPrefillWarps) {
      weights[lane][i] = stored && first_row + i < height ? static_cast<Sum>(row.value(first_row + i, column)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kPrefillTokens; i += kPrefillWarps)
      inputs[i + warp][lane] = load_x<T>(args.x, first_token + i + warp, input);
    __syncthreads();
#pragma unroll 8
    for (int within = 0; within < kSide; ++within) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] += inputs[my_token + i / 4][within] * weights[within][my_row + i % 4];
    }
  }

#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const std::int64_t token = first_token + my_token + i / 4;
    const int within = first_row + my_row + i % 4;
    const int feature = block_row * height + within;
    if (token < args.x.rows && within < height && feature < args.output.y.cols) {
      args.output.finish(token, feature, sums[i / 4][i % 4]);
    }
  }
}

// The CTAs of either kernel, features fastest.
struct Grid {
  std::int64_t feature_tiles;
  std::int64_t token_tiles;

  [[nodiscard]] std::int64_t ctas() const { return feature_tiles * token_tiles; }
};

Grid decode_grid(const Problem& problem) {
  return {ceil_div<std::int64_t>(problem.out(), kDecodeFeatures),
          ceil_div<std::int64_t>(problem.tokens(), kDecodeTokens)};
}

Grid prefill_grid(const Problem& problem) {
  const Geometry geometry(problem.weight.format);
  return {geometry.rows() * ceil_div(geometry.block().rows, kSide),
          ceil_div<std::int64_t>(problem.tokens(), kPrefillTokens)};
}

template <Grid (*GridOf)(const Problem&)>
const char* supports(const Problem& problem) {
  return GridOf(problem).ctas() >> 31 != 0 ? "it takes fewer than 2^31 tiles" : nullptr;
}

// A CTA's time for each stored column is ColumnNs. The latency is high enough that tensor cores win wherever they can.
template <Grid (*GridOf)(const Problem&), int ColumnNs>
double estimated_us(const Problem& problem) {
  constexpr double kLatencyUs = 20;
  const Geometry geometry(problem.weight.format);
  const double columns = static_cast<double>(geometry.blocks() * geometry.block().cols) /
                         static_cast<double>(std::max<std::int64_t>(geometry.rows(), 1));
  const double waves =
      static_cast<double>(GridOf(problem).ctas()) / device_info(problem.device().index).multiprocessors;
  return kLatencyUs + (waves + 2) * (columns + 64) * ColumnNs * 1e-3;
}

template <class Launch>
void launch_for_x(const Problem& problem, const Grid& grid, int warps, Launch launch) {
  const LaunchShape shape{dim3(grid.ctas()), dim3(warps * kWarpThreads)};
  const auto run = [&](auto type) {
    launch(type, shape, Arguments{problem.x, Blocks(problem.weight), problem.output},
           static_cast<unsigned>(grid.feature_tiles));
  };
  with_value_type(problem.x.dtype, run);
}

void launch_decode(const Problem& problem, const Context& context) {
  launch_for_x(problem, decode_grid(problem), kDecodeFeatures,
               [&]<class T>(T /*type*/, const LaunchShape& shape, const auto&... arguments) {
                 launch<plain_decode_kernel<T>>(shape, context, arguments...);
               });
}

void launch_prefill(const Problem& problem, const Context& context) {
  launch_for_x(problem, prefill_grid(problem), kPrefillWarps,
               [&]<class T>(T /*type*/, const LaunchShape& shape, const auto&... arguments) {
                 launch<plain_prefill_kernel<T>>(shape, context, arguments...);
               });
}

}  // namespace

constinit const std::array<Kernel, 2> kPlain{
    Kernel{"block.cuda.plain.decode", Pattern::block, DeviceKind::cuda, supports<decode_grid>, no_workspace,
           estimated_us<decode_grid, 9>, launch_decode},
    Kernel{"block.cuda.plain.prefill", Pattern::block, DeviceKind::cuda, supports<prefill_grid>, no_workspace,
           estimated_us<prefill_grid, 80>, launch_prefill}};

}  // namespace nullskip::cuda::block
