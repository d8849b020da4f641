// 2:4 for few tokens on compute capability 8.0 and later, where the time goes into reading the weight once.
//
// Without clusters, only a CTA can add partial sums in a fixed order. So tiles are low, to give every multiprocessor
// some, and a CTA's warps split the inputs. Each warp has a ring of its own (sm80_steps.cuh) and waits for no other
// until the end, when their sums meet in shared memory.
//
// A ring keeps more bytes in flight than registers could, and takes x a whole cache line at a time. Loaded straight
// into mma's registers, every four bytes of a lane would cost L1 a look-up for each token.
#include <algorithm>

#include "cuda/ampere/epilogue.cuh"
#include "cuda/ampere/pipeline.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/kernels.h"
#include "cuda/semi/sm80_steps.cuh"

namespace nullskip::cuda::semi {
namespace {

constexpr int kMostWarps = 8;

// Resident counts CTAs of kMostWarps.
template <int Features, int Tokens, int Resident>
using WarpTile = ampere::Shape<Features, Tokens, Features, Tokens, Resident>;

struct Arguments {
  ampere::XRows x;
  sm80::Weight weight;
  Output output;
  ampere::Types types;
  int token_tiles;
  int slots;
  int ring_bytes;
};

template <class Shape, class Sum>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, Shape::kResident)
    sm80_decode_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  // The CTAs that read the same weights run together.
  const int feature = static_cast<int>(blockIdx.x / args.token_tiles) * Shape::kFeatures;
  const int token = static_cast<int>(blockIdx.x % args.token_tiles) * Shape::kTokens;
  const int warps = static_cast<int>(blockDim.x / kWarpThreads);
  const int warp = warp_index();
  const int begin = args.weight.steps * warp / warps;
  const int end = args.weight.steps * (warp + 1) / warps;
  const u32 rings = shared_address(memory);
  if (thread_index() < Shape::kFeatures) prefetch_terms(args.output, feature + thread_index());
  typename Shape::template Sums<Sum> sums = {};
  args.types.with_operands<Sum>([&]<class W, class X>(W /*weight*/, X /*x*/) {
    using Steps = sm80::Steps<W, X, Shape>;
    static_assert(ampere::kFewestSlots * Steps::kSlotBytes >= Shape::kTokens * ampere::WarpRows<Shape, Sum>::kPitch);
    ampere::multiply_steps<Shape>(sums, Steps(args.x, args.weight, feature, token, begin, end), end - begin,
                                  rings + warp * args.ring_bytes, args.slots);
  });
  ampere::finish_shares<Shape, Sum>(args.output, sums, rings, args.ring_bytes, feature, token);
}

// With as near to `warps` as have steps and shared memory.
template <class Shape>
ampere::Plan plan_with(const Problem& problem, int warps) {
  constexpr int kMostResident = 4;
  ampere::Work work = sm80::work_of<Shape>(problem);
  const int room = device_info(problem.device().index).shared_bytes / (ampere::kFewestSlots * work.slot_bytes);
  work.splits = std::min({warps, kMostWarps, room, static_cast<int>(work.steps)});
  work.most_resident = std::min(Shape::kResident * kMostWarps / work.splits, kMostResident);
  return {problem, work};
}

// Half as many warps, where their rings would be so short that they often run empty.
template <class Shape>
ampere::Plan make_plan(const Problem& problem) {
  if (problem.settings.splits > 0) return plan_with<Shape>(problem, problem.settings.splits);
  const ampere::Plan most = plan_with<Shape>(problem, kMostWarps);
  return most.room_when_full() > ampere::kFewestSlots ? most : plan_with<Shape>(problem, kMostWarps / 2);
}

template <class Shape>
std::vector<Settings> alternatives(const Problem& problem) {
  const ampere::Plan plan = make_plan<Shape>(problem);
  std::vector<Settings> all = plan.alternatives();
  for (const int warps : {2, 4, 6, 8}) {
    if (warps != plan.splits() && plan_with<Shape>(problem, warps).splits() == warps) all.push_back({.splits = warps});
  }
  return all;
}

template <class Shape>
void launch_readable(const Problem& problem, const Context& context) {
  const ampere::Plan plan = make_plan<Shape>(problem);
  const Arguments args{ampere::XRows(problem.x), sm80::Weight(problem), problem.output,   ampere::Types(problem),
                       plan.token_tiles(),       plan.slots(),          plan.ring_bytes()};
  const LaunchShape shape{dim3(plan.tiles()), dim3(plan.splits() * kWarpThreads), plan.shared_bytes()};
  args.types.with_sum([&]<class Sum>(Sum /*type*/) { launch<sm80_decode_kernel<Shape, Sum>>(shape, context, args); });
}

template <class Shape>
const char* supports(const Problem& problem) {
  if (const char* reason = ampere::supports_tiles(problem, Shape::kFeatures, Shape::kTokens)) return reason;
  return problem.tokens() > 1024 ? "it takes at most 1024 tokens" : nullptr;
}

template <class Shape>
constexpr Kernel row(const char* name) noexcept {
  Kernel kernel = ampere::row<make_plan<Shape>, launch_readable<Shape>>(name, Pattern::semi, supports<Shape>);
  kernel.alternatives = alternatives<Shape>;
  return kernel;
}

}  // namespace

constinit const std::array<Kernel, 4> kSm80Decode{
    row<WarpTile<16, 8, 3>>("semi.sm80.decode.16x8"), row<WarpTile<32, 16, 2>>("semi.sm80.decode.32x16"),
    row<WarpTile<32, 32, 2>>("semi.sm80.decode.32x32"), row<WarpTile<64, 32, 1>>("semi.sm80.decode.64x32")};

}  // namespace nullskip::cuda::semi
