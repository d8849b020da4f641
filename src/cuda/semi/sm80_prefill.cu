// 2:4 for many tokens on compute capability 8.0 and later, with mma.sp.
//
// A CTA computes one tile, in the order of ampere/plan.h. All of its warps fill one ring (sm80_steps.cuh), and each
// then multiplies and finishes 64 features for some of the tokens.
//
// A sparse mma takes twice as much of x as a dense one in the same time, so L2 and shared memory are as near their
// limits as the tensor cores. The main tile is therefore the largest that fits the registers.
#include "cuda/ampere/epilogue.cuh"
#include "cuda/ampere/pipeline.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/kernels.h"
#include "cuda/semi/sm80_steps.cuh"

namespace nullskip::cuda::semi {
namespace {

struct Arguments {
  ampere::XRows x;
  sm80::Weight weight;
  Output output;
  ampere::Types types;
  ampere::TileOrder order;
  int slots;
};

template <class Shape, class Sum>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResident)
    sm80_prefill_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  const u32 ring = shared_address(memory);
  const auto place = args.order[static_cast<int>(blockIdx.x)];
  const int feature = place.feature_tile * Shape::kFeatures;
  const int token = place.token_tile * Shape::kTokens;
  typename Shape::template Sums<Sum> sums = {};
  args.types.with_operands<Sum>([&]<class W, class X>(W /*weight*/, X /*x*/) {
    using Steps = sm80::Steps<W, X, Shape>;
    static_assert(ampere::kFewestSlots * Steps::kSlotBytes >= ampere::kTileFinishBytes<Shape>);
    const Steps steps(args.x, args.weight, feature, token, 0, args.weight.steps);
    ampere::multiply_steps<Shape>(sums, steps, args.weight.steps, ring, args.slots);
  });
  ampere::finish_tile<Shape, Sum>(args.output, sums, ring, feature, token);
}

template <class Shape>
ampere::Plan make_plan(const Problem& problem) {
  return {problem, sm80::work_of<Shape>(problem)};
}

template <class Shape>
void launch_readable(const Problem& problem, const Context& context) {
  const ampere::Plan plan = make_plan<Shape>(problem);
  const Arguments args{ampere::XRows(problem.x), sm80::Weight(problem), problem.output,
                       ampere::Types(problem),   plan.order(),          plan.slots()};
  const LaunchShape shape{dim3(plan.tiles()), dim3(Shape::kThreads), plan.shared_bytes()};
  args.types.with_sum([&]<class Sum>(Sum /*type*/) { launch<sm80_prefill_kernel<Shape, Sum>>(shape, context, args); });
}

template <class Shape>
const char* supports(const Problem& problem) {
  return ampere::supports_tiles(problem, Shape::kFeatures, Shape::kTokens);
}

template <class Shape>
constexpr Kernel row(const char* name) noexcept {
  return ampere::row<make_plan<Shape>, launch_readable<Shape>>(name, Pattern::semi, supports<Shape>);
}

}  // namespace

constinit const std::array<Kernel, 2> kSm80Prefill{row<ampere::Shape<256, 128, 64, 64, 1>>("semi.sm80.prefill.256x128"),
                                                   row<ampere::Shape<128, 64, 64, 32, 3>>("semi.sm80.prefill.128x64")};

}  // namespace nullskip::cuda::semi
