// A thread adds two adjacent features of a few tokens.
#include "cuda/epilogue_rows.cuh"
#include "cuda/launch.cuh"
#include "cuda/partial_sums.h"
#include "cuda/ptx/sync.cuh"

namespace nullskip::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTokens = 4;

struct Arguments {
  const void* sums;
  int splits;
  int pitch;
  Output output;
};

template <class Pair>
__global__ void __launch_bounds__(kThreads) add_kernel(const __grid_constant__ Arguments args) {
  constexpr int kSplitsAtOnce = 4;
  ptx::start_next_kernel();
  const int feature = 2 * static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const TokenBatch tokens{static_cast<int>(blockIdx.y) * kTokens, 1, static_cast<int>(args.output.y.rows)};
  const int row_pairs = args.splits * args.pitch / 2;
  const Pair* from = static_cast<const Pair*>(args.sums) + tokens.first * row_pairs + feature / 2;
  ptx::wait_for_previous_kernel();
  if (feature >= args.output.y.cols) return;

  prefetch_terms(args.output, feature);
  Pair sums[kTokens] = {};
#pragma unroll 1
  for (int first = 0; first < args.splits; first += kSplitsAtOnce) {
    Pair parts[kSplitsAtOnce][kTokens];
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce * kTokens; ++i) {
      const int split = first + i / kTokens;
      const bool exists = split < args.splits && tokens.has(i % kTokens);
      parts[i / kTokens][i % kTokens] =
          exists ? __ldcg(from + i % kTokens * row_pairs + split * (args.pitch / 2)) : Pair{};
    }
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) sums[i] = {sums[i].x + part[i].x, sums[i].y + part[i].y};
    }
  }
  PairFinisher(args.output, feature)(tokens, sums);
}

bool has_integer_sums(const Problem& problem) { return problem.x.dtype == DType::int8; }

}  // namespace

int PartialSums::pitch() const { return round_up(static_cast<int>(problem_.out()), kBandFeatures); }

std::size_t PartialSums::bytes() const { return sizeof(float) * problem_.tokens() * splits_ * pitch(); }

double PartialSums::estimated_us() const { return 2.81 + static_cast<double>(bytes()) / 1.96e6; }

Problem PartialSums::bare_problem(std::byte* memory) const {
  Problem bare = problem_;
  const DType dtype = has_integer_sums(problem_) ? DType::int32 : DType::float32;
  bare.output = {.y = {memory, dtype, problem_.tokens(), std::int64_t{splits_} * pitch(), problem_.device()},
                 .bias = {},
                 .residual = {},
                 .activation = Activation::none};
  return bare;
}

void PartialSums::finish(const std::byte* memory, const Context& context) const {
  const LaunchShape shape{
      .grid = dim3(ceil_div(pitch(), 2 * kThreads), ceil_div<std::int64_t>(problem_.tokens(), kTokens)),
      .block = dim3(kThreads),
      .dependent = true};
  const Arguments args{memory, splits_, pitch(), problem_.output};
  if (has_integer_sums(problem_)) return launch<add_kernel<int2>>(shape, context, args);
  launch<add_kernel<float2>>(shape, context, args);
}

}  // namespace nullskip::cuda
