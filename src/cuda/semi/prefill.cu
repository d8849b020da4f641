// 2:4 for many tokens on Hopper: persistent and warp-specialized, one CTA a multiprocessor.
//
// Two consumer warpgroups multiply steps (mainloop.cuh). In a third, one thread loads and the other warps store
// (epilogue_ring.cuh). All three roles walk the same tiles (schedule.h) and the same ring.
//
// A sparse wgmma is bound by reading its operands from shared memory, and the card then runs at its power limit. So
// the main tile is the largest that fits the registers: it moves the fewest bytes.
#include <algorithm>

#include "cuda/epilogue_ring.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/kernels.h"
#include "cuda/semi/mainloop.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda::semi {
namespace {

struct Arguments {
  CUtensorMap x_wide;
  CUtensorMap x_narrow;
  RingOutput out;
  WeightTiles weight;
  Schedule schedule;
};

template <class Step>
constexpr int kSlots = ring_slots(Step::kSlotBytes, hopper_shared_bytes(1));

template <class Step>
constexpr int kRingBytes = ring_bytes(Step::kSlotBytes, kSlots<Step>);

template <class Step>
using PrefillRing = Ring<Step::kSlotBytes, Step::Tile::kWarps, Overtaking<kSlots<Step>>>;

// The largest tile leaves no registers for the general epilogue, or for promoted sums.
template <class Tile>
constexpr bool kIsLargest = Tile::kGroupBands > 1;

// Promoted sums take the registers twice, so their tiles are narrower.
template <class X, Route How, class Tile>
using PrefillStep = Step<X, How, std::conditional_t<How == Route::promoted, cuda::Tile<2, 1, 192>, Tile>>;

template <class Tile, class Body>
auto with_step(const Problem& problem, Body body) {
  return with_route<true>(problem,
                          [&]<class X, class How>(X, How) { return body(PrefillStep<X, How::value, Tile>{}); });
}

// A wgmma's width is part of the instruction, so each width has a loop of its own.
template <class Step, int Width = Step::Tile::kTokens>
NULLSKIP_DEVICE void multiply_width(typename Step::Sums& sums, PrefillRing<Step>& ring, const WeightTiles& weight,
                                    int group, int width) {
  if constexpr (Width > kBoxTokens) {
    if (width < Width) return multiply_width<Step, Width - kBoxTokens>(sums, ring, weight, group, width);
  }
  multiply<Step, Width>(sums, ring, weight, weight.steps, group);
}

template <class Step, template <class, class> class EpilogueOf>
__global__ void __launch_bounds__(Step::Tile::kThreads + kGroupThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments args) {
  using Tile = typename Step::Tile;
  using Epilogue = EpilogueOf<Step, PrefillRing<Step>>;
  extern __shared__ __align__(kSlotAlignment) std::byte memory[];
  PrefillRing<Step> ring(shared_address(memory), {});
  const Schedule& schedule = args.schedule;
  const int first = static_cast<int>(blockIdx.x);
  const int stride = static_cast<int>(gridDim.x);
  const int warp = warp_index();
  ptx::start_next_kernel();
  if (warp == Tile::kWarps) ptx::prefetch_map(schedule.wide_tiles > 0 ? args.x_wide : args.x_narrow);
  ring.initialize(warp);
  ptx::wait_for_previous_kernel();

  if (warp < Tile::kWarps) {
    ptx::take_registers<232>();
    for (int item = first; item < schedule.items(); item += stride) {
      const Placement tile = schedule.place(item);
      const Epilogue epilogue(args.out, tile, warp, shared_address(memory) + kRingBytes<Step>);
      typename Step::Sums sums;
      multiply_width<Step>(sums, ring, args.weight, warp / kGroupWarps, tile.width);
      epilogue.finish(ring, sums);
    }
    return;
  }

  ptx::give_up_registers<40>();
  if (warp == Tile::kWarps && ptx::elect_one()) {
    for (int item = first; item < schedule.items(); item += stride) {
      const Placement tile = schedule.place(item);
      const CUtensorMap& x = tile.width == Tile::kTokens ? args.x_wide : args.x_narrow;
#pragma unroll 1
      for (int step = 0; step < args.weight.steps; ++step) {
        load_step<Step, ptx::Reuse::likely>(ring, x, args.weight, tile, step);
      }
      Epilogue::open_slots(ring, args.out, tile);
    }
  }
  if constexpr (Epilogue::kHasStoringWarps) {
    const int storing_warp = warp - Tile::kWarps - 1;
    if (storing_warp < 0 || (storing_warp > 0 && args.out.y_mapped)) return;
    u32 parities = 0;
    for (int item = first; item < schedule.items(); item += stride) {
#pragma unroll 1
      for (int step = 0; step < args.weight.steps; ++step) ring.advance();
      Epilogue::store_slots(ring, parities, args.out, schedule.place(item), storing_warp);
    }
  }
}

template <class Step>
Waves schedule_for(const Problem& problem) {
  const WeightTiles weight(problem, Step::kColumns);
  return make_schedule({.out = static_cast<int>(problem.out()),
                        .tokens = static_cast<int>(problem.tokens()),
                        .ctas = device_info(problem.device().index).multiprocessors,
                        .tile_features = Step::Tile::kFeatures,
                        .wide = Step::Tile::kTokens,
                        .granule = kBoxTokens,
                        .overhead_tokens = 48,
                        .reading_tokens = Step::kRoute == Route::widened ? 2 : 3,
                        .feature_tile_bytes = std::int64_t{weight.steps} * Step::kWeightBytes});
}

template <class Step, template <class, class> class Epilogue>
void launch_mappable(const Problem& problem, const Context& context) {
  constexpr int kSharedBytes = kRingBytes<Step> + Epilogue<Step, PrefillRing<Step>>::kSharedBytes;
  static_assert(kSharedBytes <= hopper_shared_bytes(1));
  const Schedule schedule = schedule_for<Step>(problem).schedule;
  const Arguments args{make_tensor_map(problem.x, schedule.wide), make_tensor_map(problem.x, schedule.narrow),
                       RingOutput(problem.output), WeightTiles(problem, Step::kColumns), schedule};
  const int multiprocessors = device_info(problem.device().index).multiprocessors;
  // An early start saves a microsecond or two, but a launch of many waves measures up to 4% slower with it.
  const LaunchShape shape{.grid = dim3(std::min(schedule.items(), multiprocessors)),
                          .block = dim3(Step::Tile::kThreads + kGroupThreads),
                          .shared_bytes = kSharedBytes,
                          .dependent = schedule.items() <= 2 * multiprocessors};
  launch<prefill_kernel<Step, Epilogue>>(shape, context, args);
}

template <class Tile>
void launch_any(const Problem& problem, const Context& context) {
  with_step<Tile>(problem, [&]<class Step>(Step /*step*/) {
    if constexpr (!kIsLargest<Tile>) {
      if (!RingOutput::fits_slots(problem.output, problem.x.dtype))
        return Staging(problem).for_each_pass(context, launch_mappable<Step, RowEpilogue>);
    }
    Staging(problem).for_each_pass(context, launch_mappable<Step, SlotEpilogue>);
  });
}

std::size_t staging_bytes(const Problem& problem) { return Staging(problem).bytes(); }

template <class Tile>
const char* supports(const Problem& problem) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;  // coordinates and tiles are counted in 32 bits
  if (const char* reason = supports_hopper(problem)) return reason;
  if (problem.tokens() > kMost ||
      problem.tokens() / kBoxTokens * ceil_div<std::int64_t>(problem.out(), Tile::kFeatures) > kMost) {
    return "it takes at most 2^30 tokens and tiles";
  }
  if (!kIsLargest<Tile>) return nullptr;
  if (problem.x.dtype == DType::float8_e4m3fn && !problem.weight.format.fast_accum) {
    return "it needs fast_accum for an e4m3 x";
  }
  if (!RingOutput::fits_slots(problem.output, problem.x.dtype)) {
    return "it needs one 16-bit type for a float x, the output and the residual, whose rows must be aligned to 16 "
           "bytes";
  }
  return nullptr;
}

template <class Step>
double prefill_us(const Problem& problem) {
  using Tile = typename Step::Tile;
  const WeightTiles weight(problem, Step::kColumns);
  const auto [schedule, wide_waves, narrow_waves] = schedule_for<Step>(problem);
  const auto tile_us = [&](double width) {
    const double load_us = (Step::kWeightBytes + width * kBoxRowBytes) / 140e3;
    const double multiply_us = Tile::kFeatures * width * 6.5e-6;
    return weight.steps * std::max(0.18, load_us + multiply_us) + Tile::kFeatures * width * 8e-5;
  };
  const double wide_us = wide_waves * tile_us(schedule.wide);
  const double narrow_us = narrow_waves * tile_us(schedule.narrow);
  const double read_us = 1.2 * weight.read_us();
  const bool read_twice = wide_waves > 0 && narrow_waves > 0 && weight.bytes() > kCachedBytes;
  return 1.8 + (read_twice ? overlapped(wide_us, read_us) + overlapped(narrow_us, read_us)
                           : overlapped(wide_us + narrow_us, read_us));
}

template <class Tile>
double estimated_us(const Problem& problem) {
  return with_step<Tile>(problem,
                         [&]<class Step>(Step /*step*/) { return Staging(problem).estimated_us(prefill_us<Step>); });
}

template <class Tile>
constexpr Kernel row(const char* name) noexcept {
  return {name, Pattern::semi, DeviceKind::cuda, supports<Tile>, staging_bytes, estimated_us<Tile>, launch_any<Tile>};
}

}  // namespace

constinit const Kernel kPrefill256x192 = row<Tile<2, 2, 192>>("semi.sm90.prefill.256x192");
constinit const Kernel kPrefill128x256 = row<Tile<2, 1, 256>>("semi.sm90.prefill.128x256");

}  // namespace nullskip::cuda::semi
