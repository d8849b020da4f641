// Blocks for few tokens, where the time goes into reading the weight once.
//
// A CTA takes 16 or 32 features, and its warps share out their row of cells. A core matrix is both one cache line and
// one register of mma's operand A, so cells go straight from memory to the tensor cores. x comes through L1. The warps
// then add their sums through shared memory, in a fixed order.
//
// Where a row's cells lie is itself a load away, and that must wait for the previous kernel. So on Hopper the first
// CTAs begin by having the start of the weight, indices and all, fetched into L2, which is safe whoever writes it.
#pragma once

#include <algorithm>

#include "cuda/block/cells.cuh"
#include "cuda/cost.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda::block::decode {

using ptx::kPanelRows;
using ptx::kPanelTokens;
inline constexpr int kMostWarps = 8;
inline constexpr int kPrefetchers = 128;

template <int Features, int Tokens, bool Hopper>
struct Shape {
  static constexpr bool kHopper = Hopper;
  static constexpr int kFeatures = Features;
  static constexpr int kTokens = Tokens;
  static constexpr int kPanels = Features / kPanelRows;
  static constexpr int kTokenPanels = Tokens / kPanelTokens;
  static constexpr int kBatch = std::min(8 / kPanels, 16 / kTokenPanels);  // cells in flight: 32 registers an operand
  static constexpr int kSumsPitch = Features + 4;                          // spreads a warp's stores over all banks
  static constexpr int kResident = Tokens == kPanelTokens ? 3 : 2;  // CTAs of kMostWarps that the registers allow
  static constexpr int kWarpSums = Tokens * kSumsPitch;
};

struct Arguments {
  MatrixView x;
  Cells weight;
  Output output;
  const std::byte* packed;
  int prefetch_bytes;
  int prefetch_share;  // of a CTA
};

// The operands of some cells in a row. Those beyond the row's end, or x's edges, are zeros.
template <class W, class X, class Shape>
struct Batch {
  static constexpr int kCellChunks = sizeof(W) * kStripColumns / kChunkBytes;
  static constexpr int kXWords = sizeof(X) * kStripColumns / kChunkBytes;

  u32 cells[Shape::kBatch][Shape::kPanels][2 * kCellChunks] = {};
  u32 x[Shape::kBatch][Shape::kTokenPanels][kXWords] = {};

  // `from` is this lane's word of the first cell.
  NULLSKIP_DEVICE void load_cells(const std::byte* from, int height, int count) {
#pragma unroll
    for (int cell = 0; cell < Shape::kBatch; ++cell) {
#pragma unroll
      for (int chunk = 0; chunk < kCellChunks; ++chunk, from += height * kChunkBytes) {
#pragma unroll
        for (int eight = 0; eight < 2 * Shape::kPanels; ++eight) {
          if (cell < count)
            cells[cell][eight / 2][2 * chunk + eight % 2] = ptx::load_streaming(from + eight * 8 * kChunkBytes);
        }
      }
    }
  }

  // Lane i has the first column of cell i. A lane's inputs are those of its words of the cell.
  NULLSKIP_DEVICE void load_x(const MatrixView& from, int first_token, int columns) {
    const int token = first_token + lane_index() / 4;
    const X* row = static_cast<const X*>(from.data) + token * from.row_stride;
#pragma unroll
    for (int cell = 0; cell < Shape::kBatch; ++cell) {
      const int first = __shfl_sync(~0U, columns, cell) + lane_index() % 4 * 4 / kCellChunks;
#pragma unroll
      for (int panel = 0; panel < Shape::kTokenPanels; ++panel) {
#pragma unroll
        for (int word = 0; word < kXWords; ++word) {
          const int column = first + word * (sizeof(W) == 1 ? 2 : 8);
          if (token + panel * kPanelTokens < static_cast<int>(from.rows) && column < static_cast<int>(from.cols)) {
            x[cell][panel][word] = *reinterpret_cast<const u32*>(row + panel * kPanelTokens * from.row_stride + column);
          }
        }
      }
    }
  }

  NULLSKIP_DEVICE void multiply(SumOf<X> (&sums)[Shape::kPanels][Shape::kTokenPanels][4]) const {
#pragma unroll
    for (int cell = 0; cell < Shape::kBatch; ++cell) {
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        const auto& a = cells[cell][panel];
#pragma unroll
        for (int i = 0; i < Shape::kTokenPanels; ++i) multiply(sums[panel][i], a, x[cell][i]);
      }
    }
  }

 private:
  // e4m3 is widened on both sides, which costs nothing here, and keeps the sums in float32 whatever the GPU.
  static NULLSKIP_DEVICE void multiply(SumOf<X> (&sums)[4], const u32 (&a)[2 * kCellChunks], const u32 (&b)[kXWords]) {
    if constexpr (std::is_same_v<W, X> && !std::is_same_v<X, Float8>) {
      ptx::mma<X>(sums, a, b);
    } else {
      using Wide = std::conditional_t<sizeof(X) == 1, Half, X>;
      const uint2 upper = ptx::widen_codes<W, Wide>(a[0]);
      const uint2 lower = ptx::widen_codes<W, Wide>(a[1]);
      const uint2 inputs = sizeof(X) == 1 ? ptx::widen_codes<Float8, Half>(b[0]) : uint2{b[0], b[kXWords - 1]};
      ptx::mma<Wide>(sums, {upper.x, lower.x, upper.y, lower.y}, {inputs.x, inputs.y});
    }
  }
};

NULLSKIP_DEVICE int log2_of(int power) { return __ffs(power) - 1; }

NULLSKIP_DEVICE void prefetch(const Arguments& args, int feature) {
  if (blockIdx.x < kPrefetchers) {
    const int first = static_cast<int>(blockIdx.x) * args.prefetch_share;
    const int bytes = min(args.prefetch_share, args.prefetch_bytes - first);
    if (bytes > 0) ptx::bulk_prefetch(args.packed + first, bytes);
  }
  const MatrixView& bias = args.output.bias;
  if (bias.data != nullptr) {
    ptx::prefetch_line(static_cast<const std::byte*>(bias.data) + feature * bias.col_stride * size_of(bias.dtype));
  }
}

template <class W, class X, class Shape>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, Shape::kResident)
    decode_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) std::byte memory[];
  const Cells& weight = args.weight;
  const int feature = static_cast<int>(blockIdx.x) * Shape::kFeatures;
  const int token = static_cast<int>(blockIdx.y) * Shape::kTokens;
  const int warps = static_cast<int>(blockDim.x / kWarpThreads);
  const int warp = warp_index();
  const int lane = lane_index();
  if constexpr (Shape::kHopper) {
    if (warp == 0 && blockIdx.y == 0 && ptx::elect_one()) prefetch(args, feature);
  }
  ptx::wait_for_previous_kernel();

  const CellRow row = weight.row(feature >> log2_of(weight.height));
  const int cell_bytes = weight.height * kStripColumns * static_cast<int>(sizeof(W));
  const std::byte* mine = weight.values + (feature & (weight.height - 1)) * kChunkBytes + 4 * lane;
  const int end = row.count * (warp + 1) >> log2_of(warps);
  SumOf<X> sums[Shape::kPanels][Shape::kTokenPanels][4] = {};
#pragma unroll 1
  for (int first = row.count * warp >> log2_of(warps); first < end; first += Shape::kBatch) {
    Batch<W, X, Shape> batch;
    const bool has_cell = lane < Shape::kBatch && first + lane < end;
    const int columns = has_cell ? weight.column(row, first + lane) : static_cast<int>(args.x.cols);
    const std::byte* cells = mine + u64{row.first + first} * cell_bytes;
    // The branch and the barrier keep ptxas from waiting for some loads before it has issued the rest.
    if (end - first >= Shape::kBatch) {
      batch.load_cells(cells, weight.height, Shape::kBatch);
    } else {
      batch.load_cells(cells, weight.height, end - first);
    }
    batch.load_x(args.x, token, columns);
    __syncwarp();
    batch.multiply(sums);
  }

  ptx::start_next_kernel();

  auto* const partial = reinterpret_cast<SumOf<X>*>(memory);  // [warp][token][feature]
#pragma unroll
  for (int i = 0; i < Shape::kPanels * Shape::kTokenPanels * 4; ++i) {
    const int panel = i / 4 / Shape::kTokenPanels;
    const int token_panel = i / 4 % Shape::kTokenPanels;
    partial[warp * Shape::kWarpSums + (token_panel * kPanelTokens + lane % 4 * 2 + i % 2) * Shape::kSumsPitch +
            panel * kPanelRows + i % 4 / 2 * 8 + lane / 4] = sums[panel][token_panel][i % 4];
  }
  __syncthreads();
  const int my_feature = thread_index() % Shape::kFeatures;
  const int tokens = min(Shape::kTokens, static_cast<int>(args.x.rows) - token);
  if (feature + my_feature >= args.output.y.cols) return;
#pragma unroll 1
  for (int i = thread_index() / Shape::kFeatures; i < tokens; i += warps * kWarpThreads / Shape::kFeatures) {
    SumOf<X> sum = 0;
    for (int from = 0; from < warps; ++from)
      sum += partial[from * Shape::kWarpSums + i * Shape::kSumsPitch + my_feature];
    args.output.finish(token + i, feature + my_feature, sum);
  }
}

template <class Shape>
struct DecodeConfig {
  int multiprocessors;
  int feature_tiles;
  int token_tiles;
  int warps = kMostWarps;

  explicit DecodeConfig(const Problem& problem)
      : multiprocessors(device_info(problem.device().index).multiprocessors),
        feature_tiles(ceil_div(static_cast<int>(problem.out()), Shape::kFeatures)),
        token_tiles(ceil_div(static_cast<int>(problem.tokens()), Shape::kTokens)) {
    if (feature_tiles * token_tiles > Shape::kResident * multiprocessors) warps /= 2;
  }
};

template <class Shape>
void launch_readable(const Problem& problem, const Context& context) {
  constexpr std::size_t kPrefetchBytes = 4 << 20;  // about what memory delivers while one kernel gives way to the next
  const DecodeConfig<Shape> config(problem);
  const auto prefetch_bytes = static_cast<int>(std::min(problem.weight.bytes, kPrefetchBytes));
  const int prefetchers = std::min(kPrefetchers, config.feature_tiles);
  const Arguments args{.x = problem.x,
                       .weight = Cells(Blocks(problem.weight)),
                       .output = problem.output,
                       .packed = static_cast<const std::byte*>(problem.weight.data),
                       .prefetch_bytes = prefetch_bytes,
                       .prefetch_share = round_up(ceil_div(prefetch_bytes, prefetchers), 128)};
  const LaunchShape shape{.grid = dim3(config.feature_tiles, config.token_tiles),
                          .block = dim3(config.warps * kWarpThreads),
                          .shared_bytes = config.warps * Shape::kWarpSums * 4,
                          .dependent = Shape::kHopper,
                          .shared_percent = 25};  // L1 holds x, and bounds the loads in flight
  with_x_type(problem, [&]<class X>(X /*type*/) {
    if (problem.weight.format.dtype == problem.x.dtype) return launch<decode_kernel<X, X, Shape>>(shape, context, args);
    if constexpr (sizeof(X) == 2) {
      with_code_type(problem.weight.format.dtype,
                     [&]<class W>(W /*type*/) { launch<decode_kernel<W, X, Shape>>(shape, context, args); });
    }
  });
}

// x is read a word at a time.
inline Staging staging(const Problem& problem) {
  const MatrixView& x = problem.x;
  const std::int64_t bytes = size_of(x.dtype);
  const std::int64_t edges = reinterpret_cast<std::intptr_t>(x.data) | x.cols * bytes | x.row_stride * bytes;
  return {problem, x.col_stride == 1 && edges % 4 == 0};
}

template <class Shape>
void launch_any(const Problem& problem, const Context& context) {
  staging(problem).for_each_pass(context, launch_readable<Shape>);
}

inline std::size_t workspace_bytes(const Problem& problem) { return staging(problem).bytes(); }

template <class Shape>
const char* supports(const Problem& problem) {
  if (const char* reason = Shape::kHopper ? supports_hopper(problem) : supports_cells(problem)) return reason;
  if (problem.weight.format.block.rows % Shape::kFeatures != 0) return "it needs blocks with a multiple of 32 rows";
  return problem.tokens() > 1024 ? "it takes at most 1024 tokens" : nullptr;
}

// Fitted, for blocks that lie at random.
struct DecodeCosts {
  double launch_us = 2.85;
  double late_start_us = 1;  // without Hopper's overlap
  double batch_us = 0.831;   // a warp waits for each
  double lines_per_us = 3250;
  double absent_token = 1.1;   // in lines
  double cell_line = 2.82;     // in lines of x
  double finish_us = 1.52e-3;  // an output
};

// Beyond a few tokens, the limit is L1's rate of looking up lines, since each token's inputs are a line of their own.
template <class Shape>
double decode_us(const Problem& problem) {
  constexpr DecodeCosts kCosts;
  const DecodeConfig<Shape> config(problem);
  const auto tokens = static_cast<double>(problem.tokens());
  const double bytes = value_bytes(problem);
  const double cells =
      bytes / static_cast<double>(size_of(problem.weight.format.dtype) * Shape::kFeatures * kStripColumns);
  const double ctas = config.feature_tiles * config.token_tiles;
  const double busy = std::min<double>(config.multiprocessors, ctas);
  const double waves = std::max(1.0, ctas * config.warps / (Shape::kResident * kMostWarps * config.multiprocessors));
  const double batches = waves * cells / (config.feature_tiles * config.warps * Shape::kBatch);
  const double x_lines = cells * static_cast<double>(size_of(problem.x.dtype)) *
                         (tokens + kCosts.absent_token * Shape::kTokens * config.token_tiles);
  const double lines = x_lines + kCosts.cell_line * config.token_tiles * bytes / 128;
  const double load_us = overlapped(bytes / kDramBytesPerUs, lines / busy / kCosts.lines_per_us);
  return kCosts.launch_us + (Shape::kHopper ? 0 : kCosts.late_start_us) +
         overlapped(load_us, batches * kCosts.batch_us) +
         tokens * static_cast<double>(problem.out()) / busy * kCosts.finish_us;
}

template <class Shape>
double estimated_us(const Problem& problem) {
  return staging(problem).estimated_us(decode_us<Shape>);
}

template <class Shape>
constexpr Kernel row(const char* name) noexcept {
  return {
      name, Pattern::block, DeviceKind::cuda, supports<Shape>, workspace_bytes, estimated_us<Shape>, launch_any<Shape>};
}

}  // namespace nullskip::cuda::block::decode
