// The main loop of every sm80 kernel: cp.async fills a ring of slots in shared memory, and the same warps multiply
// them.
//
// A slot holds a step, and a step has a few slices. A warp reads a slice into registers while it multiplies the one
// before. So a step's only barrier comes before its last products, which keep the tensor cores busy while the slot is
// refilled and the next one is first read.
//
// `Steps` is a pattern's side of this:
//   load(slot)                       starts to copy the next step, or zeros past the last one, which saves a branch
//   read(operands, slot, slice)      from shared memory, to registers that the slice before does not use
//   multiply(sums, operands, slice)
#pragma once

#include "cuda/ampere/plan.h"
#include "cuda/ampere/shape.cuh"
#include "cuda/ptx/global.cuh"

namespace nullskip::cuda::ampere {

// The instruction takes only a constant, but the ring's length depends on the card.
template <int Fewest, int Most>
NULLSKIP_DEVICE void wait_for_steps(int pending) {
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    ptx::wait_for_groups<Most>();
  } else if (pending <= kMiddle) {
    wait_for_steps<Fewest, kMiddle>(pending);
  } else {
    wait_for_steps<kMiddle + 1, Most>(pending);
  }
}

// Adds `count` steps, which may be none, to `sums`. On return, the ring is free for other uses.
template <class Shape, class Steps, class Sums>
NULLSKIP_DEVICE void multiply_steps(Sums& sums, Steps steps, int count, u32 ring, int slots) {
  const u32 end = ring + slots * Steps::kSlotBytes;
#pragma unroll 1
  for (u32 slot = ring; slot != end; slot += Steps::kSlotBytes) {
    steps.load(slot);
    ptx::commit_copies();
  }
  wait_for_steps<kFewestSlots - 1, kMostSlots - 1>(slots - 1);
  Shape::sync();

  typename Steps::Operands operands = {};
  u32 slot = ring;
  steps.read(operands, slot, 0);
#pragma unroll 1
  for (; count > 0; --count) {
#pragma unroll
    for (int slice = 1; slice < Steps::kSlices; ++slice) {
      steps.read(operands, slot, slice);
      steps.multiply(sums, operands, slice - 1);
    }
    wait_for_steps<kFewestSlots - 2, kMostSlots - 2>(slots - 2);
    Shape::sync();  // all have read this slot, and have filled the next
    const u32 spent = slot;
    slot = slot + Steps::kSlotBytes == end ? ring : slot + Steps::kSlotBytes;
    steps.read(operands, slot, 0);
    steps.load(spent);
    ptx::commit_copies();
    steps.multiply(sums, operands, Steps::kSlices - 1);
  }
  ptx::wait_for_copies();
  Shape::sync();
}

}  // namespace nullskip::cuda::ampere
