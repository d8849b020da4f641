// 2:4 without tensor cores, for float32 and for mixed types.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx/common.cuh"
#include "cuda/semi/kernels.h"
#include "formats/semi_strip.h"

namespace nullskip::cuda::semi {
namespace {

using nullskip::semi::kStripColumns;
using nullskip::semi::kStripSlots;
using nullskip::semi::Strip;
using nullskip::semi::Strips;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kRows = 8;  // of a core matrix, whose strips lie side by side

struct Arguments {
  MatrixView x;
  Strips weight;
  Output output;
};

// Few tokens: a CTA takes 8 features. A warp reads 4 strips of each at a time, and x comes through L1.
constexpr int kDecodeTokens = 4;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) plain_decode_kernel(const __grid_constant__ Arguments args) {
  using Sum = SumOf<T>;
  __shared__ Sum partial[kWarps][kDecodeTokens][kRows];
  const MatrixView& x = args.x;
  const int row = thread_index() % kRows;
  const std::int64_t feature = std::int64_t{blockIdx.x} * kRows + row;
  const std::int64_t first_token = std::int64_t{blockIdx.y} * kDecodeTokens;
  const int tokens = static_cast<int>(min(std::int64_t{kDecodeTokens}, x.rows - first_token));
  const T* inputs = static_cast<const T*>(x.data) + first_token * x.row_stride;

  Sum sums[kDecodeTokens] = {};
#pragma unroll 2
  for (int strip = thread_index() / kRows; strip < args.weight.geometry().strips(); strip += kThreads / kRows) {
    const Strip content = args.weight.read(feature, strip);
#pragma unroll
    for (int token = 0; token < kDecodeTokens; ++token) {
      if (token == tokens) break;
#pragma unroll
      for (int slot = 0; slot < kStripSlots; ++slot) {
        const int column = strip * kStripColumns + content.column(slot);
        if (column < x.cols)
          sums[token] +=
              static_cast<Sum>(content.values[slot] * to_float(inputs[token * x.row_stride + column * x.col_stride]));
      }
    }
  }

#pragma unroll
  for (int token = 0; token < kDecodeTokens; ++token) {
    for (int distance = kRows; distance < kWarpThreads; distance *= 2)
      sums[token] += __shfl_xor_sync(~0U, sums[token], distance);
    if (lane_index() < kRows) partial[thread_index() / kWarpThreads][token][row] = sums[token];
  }
  __syncthreads();
  if (const int token = thread_index() / kRows; token < tokens && feature < args.output.y.cols) {
    Sum sum = 0;
    for (const auto& of_warp : partial) sum += of_warp[token][row];
    args.output.finish(first_token + token, feature, sum);
  }
}

// Many tokens: a CTA takes 64 features x 64 tokens, and a thread 4 x 4 of them. Each weight tile is expanded in shared
// memory, since gathering x by place would cost more than the multiplications it saves.
constexpr int kSide = 64;
constexpr int kRowThreads = kSide / 4;

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    plain_prefill_kernel(const __grid_constant__ Arguments args, int feature_tiles) {
  using Sum = SumOf<T>;
  __shared__ alignas(16) Sum weights[kSide][kSide];     // [input][feature]
  __shared__ alignas(16) Sum inputs[kSide][kSide + 4];  // [token][input]
  const MatrixView& x = args.x;
  const std::int64_t first_feature = blockIdx.x % feature_tiles * kSide;
  const std::int64_t first_token = std::int64_t{blockIdx.x / feature_tiles} * kSide;
  const int across = thread_index() % kSide;
  const int quarter = thread_index() / kSide;
  const int my_feature = thread_index() % kRowThreads * 4;
  const int my_token = thread_index() / kRowThreads * 4;

  Sum sums[4][4] = {};
  for (int first = 0; first < x.cols; first += kSide) {
    // Kept across the loop, the row's addresses for every type and layout would spill.
    const int row = across - lane_index() + fresh_lane_index();
    const Strip strip = args.weight.read(first_feature + row, first / kStripColumns + quarter);
    T loaded[kSide / 4] = {};
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) {
      const std::int64_t token = first_token + 4 * i + quarter;
      if (token < x.rows && first + across < x.cols)
        loaded[i] = static_cast<const T*>(x.data)[token * x.row_stride + (first + across) * x.col_stride];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStripColumns; ++i) {
      weights[quarter * kStripColumns + i][across] = static_cast<Sum>(strip.dense(i));
      inputs[4 * i + quarter][across] = static_cast<Sum>(to_float(loaded[i]));
    }
    __syncthreads();
#pragma unroll 16
    for (int column = 0; column < kSide; ++column) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] += inputs[my_token + i / 4][column] * weights[column][my_feature + i % 4];
    }
  }

#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const std::int64_t token = first_token + my_token + i / 4;
    const std::int64_t feature = first_feature + my_feature + i % 4;
    if (token < x.rows && feature < args.output.y.cols) args.output.finish(token, feature, sums[i / 4][i % 4]);
  }
}

Arguments arguments(const Problem& problem) { return {problem.x, Strips(problem.weight), problem.output}; }

// High enough that a tensor-core kernel wins wherever there is one.
constexpr double kLatencyUs = 8;

const char* supports_decode(const Problem& problem) {
  return problem.tokens() > 1024 ? "it takes at most 1024 tokens" : nullptr;
}

double decode_us(const Problem& problem) {
  // Fewer rows leave multiprocessors idle, and take no less time.
  const std::int64_t fewest_rows = std::int64_t{2} * kRows * device_info(problem.device().index).multiprocessors;
  const auto weights = static_cast<double>(std::max(problem.out(), fewest_rows) * problem.in());
  return kLatencyUs + weights * (4e-7 + 3.7e-7 * static_cast<double>(problem.tokens()));
}

void launch_decode(const Problem& problem, const Context& context) {
  const dim3 grid(ceil_div<std::int64_t>(problem.out(), kRows),
                  ceil_div<std::int64_t>(problem.tokens(), kDecodeTokens));
  with_value_type(problem.x.dtype, [&]<class T>(T /*type*/) {
    launch<plain_decode_kernel<T>>({grid, dim3(kThreads)}, context, arguments(problem));
  });
}

std::int64_t prefill_ctas(const Problem& problem) {
  return ceil_div<std::int64_t>(problem.out(), kSide) * ceil_div<std::int64_t>(problem.tokens(), kSide);
}

double prefill_us(const Problem& problem) {
  const std::int64_t waves =
      ceil_div<std::int64_t>(prefill_ctas(problem), device_info(problem.device().index).multiprocessors);
  return kLatencyUs + static_cast<double>(waves + 1) * (3 + 0.02 * static_cast<double>(problem.in()));
}

void launch_prefill(const Problem& problem, const Context& context) {
  const int feature_tiles = ceil_div(static_cast<int>(problem.out()), kSide);
  with_value_type(problem.x.dtype, [&]<class T>(T /*type*/) {
    launch<plain_prefill_kernel<T>>({dim3(prefill_ctas(problem)), dim3(kThreads)}, context, arguments(problem),
                                    feature_tiles);
  });
}

}  // namespace

const Kernel kPlainDecode{
    "semi.cuda.plain.decode", Pattern::semi, DeviceKind::cuda, supports_decode, no_workspace, decode_us, launch_decode};
const Kernel kPlainPrefill{
    "semi.cuda.plain.prefill", Pattern::semi, DeviceKind::cuda, supports_all, no_workspace, prefill_us, launch_prefill};

}  // namespace nullskip::cuda::semi
