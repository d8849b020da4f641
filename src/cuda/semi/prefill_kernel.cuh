// 2:4 for many tokens on Hopper: persistent and warp-specialized, one CTA a multiprocessor.
//
// Two consumer warpgroups multiply steps (mainloop.cuh). In a third, one thread loads and the other warps store
// (epilogue_ring.cuh). All three roles walk the same tiles (schedule.h) and the same ring.
//
// A sparse wgmma is bound by reading its operands from shared memory, and the card then runs at its power limit. So
// the main tile is the largest that fits the registers: it moves the fewest bytes.
#pragma once

#include "cuda/epilogue_ring.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/mainloop.cuh"

namespace nullskip::cuda::semi {

struct PrefillArguments {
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
    prefill_kernel(const __grid_constant__ PrefillArguments args) {
  using Tile = typename Step::Tile;
  using Epilogue = EpilogueOf<Step, PrefillRing<Step>>;
  extern __shared__ __align__(kSlotAlignment) std::byte memory[];
  PrefillRing<Step> ring(shared_address(memory), {});
  const Schedule& schedule = args.schedule;
  const int first = static_cast<int>(blockIdx.x);
  const int stride = static_cast<int>(gridDim.x);
  const auto place = [&](int item) { return schedule.place_for(fresh_cta_index(), stride, item); };
  const int warp = warp_index();
  ptx::start_next_kernel();
  if (warp == Tile::kWarps) ptx::prefetch_map(schedule.wide_tiles > 0 ? args.x_wide : args.x_narrow);
  ring.initialize(warp);
  ptx::wait_for_previous_kernel();

  if (warp < Tile::kWarps) {
    ptx::take_registers<232>();
    for (int item = first; item < schedule.items(); item += stride) {
      const Placement tile = place(item);
      const Epilogue epilogue(args.out, tile, warp, shared_address(memory) + kRingBytes<Step>);
      typename Step::Sums sums;
      begin_sums<Step>(sums);
      multiply_width<Step>(sums, ring, args.weight, warp / kGroupWarps, tile.width);
      epilogue.finish(ring, sums);
    }
    return;
  }

  ptx::give_up_registers<40>();
  if (warp == Tile::kWarps && ptx::elect_one()) {
    for (int item = first; item < schedule.items(); item += stride) {
      const Placement tile = place(item);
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
      Epilogue::store_slots(ring, parities, args.out, place(item), storing_warp);
    }
  }
}

}  // namespace nullskip::cuda::semi
