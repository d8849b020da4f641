// The rows of the unstructured decode kernel (decode_kernel.cuh), by the tokens of a pass.
#include <algorithm>

#include "cuda/cost.h"
#include "cuda/launch.cuh"
#include "cuda/unstructured/decode_kernel.cuh"
#include "cuda/unstructured/kernels.h"

namespace nullskip::cuda::unstructured {
namespace {

constexpr int kMostTokens = 64;

int most_rows(const Problem& problem) {
  return static_cast<int>(std::min<std::int64_t>(problem.out(), nullskip::unstructured::kMostShareRows));
}

template <int Tokens>
int column_bytes(const Problem& problem) {
  return Tokens == 1 ? 4 : Tokens * static_cast<int>(size_of(problem.x.dtype));
}

template <int Tokens>
int shared_bytes(const Problem& problem) {
  return RowSums<Tokens>::bytes(most_rows(problem)) +
         staged_bytes(static_cast<int>(problem.in()), column_bytes<Tokens>(problem));
}

template <int Tokens>
const char* supports(const Problem& problem) {
  const Format& format = problem.weight.format;
  if (!format.gapped) return "it needs a weight that is dense enough to be stored with gaps";
  if (problem.tokens() > kMostTokens) return "it takes at most 64 tokens";
  if (Tokens * size_of(format.dtype) > kMostColumnBytes) return "it needs a weight of 16 or 8 bits";
  if (Tokens > 1 && problem.x.dtype != format.dtype && (size_of(format.dtype) != 1 || size_of(problem.x.dtype) != 2)) {
    return "it needs x in the weight's type, or in 16 bits for an 8-bit weight";
  }
  if (shared_bytes<Tokens>(problem) > device_info(problem.device().index).shared_bytes) {
    return "so many inputs do not fit in shared memory";
  }
  return nullptr;
}

template <int Tokens>
double estimated_us(const Problem& problem) {
  constexpr double kLaunchUs = 1.2;
  constexpr double kPassUs = 1;
  constexpr double kStagedBytesPerUs = 45e3;
  const auto real = [](auto count) { return static_cast<double>(count); };
  const int bytes = column_bytes<Tokens>(problem);
  // A gather takes as long as the most that its lanes ask of one bank of shared memory. Eight tokens reorder.
  const double entries_per_us = bytes == 4 ? 12.5e3 : bytes == 8 ? 9e3 : Tokens == 8 ? 5.9e3 : 5.3e3;
  const Geometry geometry(problem.weight.format);
  const double busy =
      real(std::clamp<std::int64_t>(geometry.shares(), 1, device_info(problem.device().index).multiprocessors));
  const double pass_us =
      kPassUs + real(problem.in() * bytes) / kStagedBytesPerUs + real(geometry.entries()) / busy / entries_per_us;
  const double passes = real(ceil_div<std::int64_t>(problem.tokens(), Tokens));
  const double reads = geometry.bytes() > kCachedBytes ? passes : 1;
  return kLaunchUs + overlapped(passes * pass_us, reads * real(geometry.bytes()) / kDramBytesPerUs);
}

// Calls body(a value of the weight's type, one of the type that x is staged in).
template <int Tokens, class Body>
void with_types(const Problem& problem, Body body) {
  with_value_type(problem.weight.format.dtype, [&]<class W>(W value) {
    if constexpr (Tokens == 1) {
      body(value, float{});
    } else if constexpr (sizeof(W) == 1) {
      with_16_bit_type(problem.x.dtype, [&](auto x) { body(value, x); });
    } else if constexpr (Tokens * sizeof(W) <= kMostColumnBytes) {
      body(value, value);
    }
  });
}

DecodeProblem decode_problem(const Problem& problem) {
  const Entries weight(problem.weight);
  const Geometry& geometry = weight.geometry();
  return {weight,
          problem.x,
          problem.output,
          static_cast<int>(geometry.shares()),
          static_cast<int>(geometry.steps()),
          most_rows(problem)};
}

template <int Tokens>
void launch_together(std::span<const Problem> problems, const Context& context) {
  constexpr int kPrefetchBytes = 3 << 20;  // about what memory delivers while one kernel gives way to the next
  // Loads in flight need room in L1. But four tokens of a wide x need over half, and a double's factors would then
  // split the memory differently and could not overlap.
  constexpr int kSharedPercent = Tokens == 4 ? 100 : 50;
  const Problem& first = problems.front();
  const DecodeProblem first_part = decode_problem(first);
  DecodeArguments args{.prefetch_slots = 0, .problems = {first_part, first_part, first_part}};
  LaunchShape shape{.grid = dim3(0, problems.size(), ceil_div<std::int64_t>(first.tokens(), Tokens)),
                    .block = dim3(kShareRuns),
                    .dependent = device_info(first.device().index).overlaps_kernels(),
                    .shared_percent = kSharedPercent};
  int shares = 0;
  for (std::size_t i = 0; i < problems.size(); ++i) {
    if (i > 0) args.problems[i] = decode_problem(problems[i]);
    shares += args.problems[i].shares;
    shape.grid.x = std::max<unsigned>(shape.grid.x, args.problems[i].shares);
    shape.shared_bytes = std::max(shape.shared_bytes, shared_bytes<Tokens>(problems[i]));
  }
  with_types<Tokens>(first, [&]<class W, class X>(W /*value*/, X /*x*/) {
    args.prefetch_slots = ceil_div(kPrefetchBytes / static_cast<int>(sizeof(Step<W>)), shares);
    // Three problems must all be resident at once, or the third would run alone.
    if constexpr (Tokens == 1 && sizeof(W) < 4) {
      if (problems.size() == 3) return launch<decode_kernel<W, X, Tokens, 3>>(shape, context, args);
    }
    launch<decode_kernel<W, X, Tokens, Tokens == 8 ? 1 : 2>>(shape, context, args);
  });
}

template <int Tokens>
constexpr Kernel row(const char* name) noexcept {
  return {.name = name,
          .pattern = Pattern::unstructured,
          .device = DeviceKind::cuda,
          .supports = supports<Tokens>,
          .workspace_bytes = no_workspace,
          .estimated_us = estimated_us<Tokens>,
          .launch =
              [](const Problem& problem, const Context& context) {
                launch_together<Tokens>({&problem, 1}, context);
              },
          .takes_sum_factor = true,
          .launch_together = launch_together<Tokens>};
}

}  // namespace

constinit const std::array<Kernel, 4> kDecode{
    row<1>("unstructured.cuda.decode.1"), row<2>("unstructured.cuda.decode.2"), row<4>("unstructured.cuda.decode.4"),
    row<8>("unstructured.cuda.decode.8")};

}  // namespace nullskip::cuda::unstructured
