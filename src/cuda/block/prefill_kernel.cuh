// Blocks for many tokens on Hopper: persistent and warp-specialized, one CTA a multiprocessor.
//
// Three consumer warpgroups multiply steps (mainloop.cuh) and finish their own sums (epilogue_parts.cuh). In a fourth,
// two warps load (loader.cuh) and two prepare tiles (tile_queue.cuh).
//
// Each piece of x meets few weights, so the traffic from L2 is large. A tile is therefore as large as the registers
// allow, and its bands are not neighbours, but follow an order in which packing made runs of four share many inputs.
#pragma once

#include <algorithm>

#include "cuda/block/loader.cuh"
#include "cuda/block/mainloop.cuh"
#include "cuda/block/prefill_launch.cuh"
#include "cuda/launch.cuh"

namespace nullskip::cuda::block {

// The sections of shared memory. A residual's boxes come out of the ring's end.
inline constexpr int kBoxesBytes = kConsumerGroups * kPartBoxBytes;
inline constexpr int kRingBytes =
    (hopper_shared_bytes(1) - 2 * kZeroBytes - kBoxesBytes - ByteRing::kBytes - TileQueue::kBytes) / kSlotAlignment *
    kSlotAlignment;
inline constexpr int kRingAt = kZeroBytes;
inline constexpr int kZerosAboveAt = kRingAt + kRingBytes;
inline constexpr int kResidualBoxesAt = kZerosAboveAt - kBoxesBytes;
inline constexpr int kBoxesAt = kZerosAboveAt + kZeroBytes;
inline constexpr int kEntriesAt = kBoxesAt + kBoxesBytes;
inline constexpr int kQueueAt = kEntriesAt + ByteRing::kBytes;
static_assert(kRingAt % kSlotAlignment == 0 && kBoxesAt % kSlotAlignment == 0 && kBoxesBytes % kSlotAlignment == 0);

template <class Product>
class Consumer {
  using Epilogue = PartEpilogue<typename Product::Value>;

 public:
  NULLSKIP_DEVICE Consumer(const PrefillArguments& args, u32 memory, int warp)
      : args_(args),
        memory_(memory),
        group_(warp / kGroupWarps),
        queue_(memory + kQueueAt),
        ring_(memory + kEntriesAt),
        epilogue_(args.out, memory + kBoxesAt, memory + kResidualBoxesAt, warp) {}

  NULLSKIP_DEVICE void run() {
    constexpr bool kCanTranspose = sizeof(typename Product::Value) == 2;
    for (; queue_.has_tile(); queue_.release()) {
      const int parts = count_parts();
      if (epilogue_.can_prefetch()) {
#pragma unroll 1
        for (int part = 0; part < parts; ++part) epilogue_.prefetch(corner(part));
      }
      typename Product::Sums sums;
      ptx::clear(sums);
      const StepPlaces places{group_, args_.x.room, memory_, memory_ + kZerosAboveAt, parts};
      if (kCanTranspose && args_.x.feature_major) {
        multiply_cells<Product, kCanTranspose>(sums, ring_, places, args_.weight);
      } else {
        multiply_cells<Product, false>(sums, ring_, places, args_.weight);
      }
      if (parts > 0) finish(sums, parts);
    }
    PartWriter::drain();
  }

 private:
  // Where this warpgroup's parts lie in the tile.
  [[nodiscard]] NULLSKIP_DEVICE int band(int part) const { return Product::kByBands ? group_ : part; }
  [[nodiscard]] NULLSKIP_DEVICE int token(int part) const { return (Product::kByBands ? part : group_) * kPartSide; }

  [[nodiscard]] NULLSKIP_DEVICE Corner corner(int part) const {
    return {queue_.token() + token(part), queue_.feature(band(part))};
  }

  [[nodiscard]] NULLSKIP_DEVICE int count_parts() const {
    const int tokens = min(args_.tiles.width, static_cast<int>(args_.out.output.y.rows) - queue_.token());
    if (band(0) >= queue_.bands() || token(0) >= tokens) return 0;
    return Product::kByBands ? ceil_div(tokens, int{kPartSide}) : queue_.bands();
  }

  // Registers take only constant indices, so each part has its own copy of the first half, and shares the second.
  NULLSKIP_DEVICE void finish(typename Product::Sums& sums, int parts) {
    queue_.wait_for_terms();
    if constexpr (!Epilogue::kCodes) epilogue_.scale(sums, [&](int part) { return queue_.terms(band(part)); });
    float values[kPartSums];
    Corner at{};
    const auto begin = [&](int part, const auto& recipe) {
      at = corner(part);
      epilogue_.begin(values, sums + part * kPartSums, queue_.terms(band(part)), queue_.token_scales(token(part)),
                      recipe);
      ptx::pin(values);
    };
    const auto follow = [&](const auto& recipe) {
#pragma unroll 1
      for (int part = 0;;) {
        epilogue_.finish(values, at, recipe);
        if (++part == parts) return;
        if (part == 1) {
          begin(1, recipe);
        } else if (part == 2 || Product::kParts == 3) {
          begin(2, recipe);
        } else {
          begin(Product::kParts - 1, recipe);
        }
      }
    };
    begin(0, args_.out.recipe);
    // Lower cells take so long to multiply that fixed recipes would not repay their code.
    if constexpr (Product::kHeight == kBandRows) {
      with_recipe<typename Product::Value, Product::kGroupScaled>(args_.out.recipe, follow);
    } else {
      follow(args_.out.recipe);
    }
  }

  const PrefillArguments& args_;
  u32 memory_;
  int group_;
  TileQueue queue_;
  ByteRing ring_;
  Epilogue epilogue_;
};

// A CTA's first cells wait for a chain of loads from the index. So one warp of each has L2 fetch a share of that.
NULLSKIP_DEVICE void prefetch_index(const Tiles& tiles, const Cells& weight) {
  constexpr u32 kLineWords = 32;
  const u32 word = ((lane_index() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * kLineWords;
  if (word <= weight.block_rows) ptx::prefetch_line(weight.starts + word);
  const u32 cell_rows = tiles.bands * (kBandRows / weight.height);
  if (word < tiles.bands + cell_rows * tiles.mask_words) ptx::prefetch_line(tiles.order + word);  // the masks follow it
}

template <class Product>
__global__ void __launch_bounds__(kConsumers + kGroupThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillArguments args) {
  extern __shared__ __align__(kSlotAlignment) std::byte shared[];
  const u32 memory = shared_address(shared);
  const int warp = warp_index();
  TileQueue queue(memory + kQueueAt);
  ptx::start_next_kernel();
  if (warp == 0) ByteRing(memory + kEntriesAt).initialize(kConsumers);
  if (warp == 1 && lane_index() == 0) queue.initialize();
  if (warp == 2) ptx::prefetch_map(args.x.map);
  if (warp == 3) prefetch_index(args.tiles, args.weight);
  if (4 * thread_index() < kZeroBytes) {
    for (const int zeros : {0, kZerosAboveAt}) ptx::store_word(memory + zeros + 4 * thread_index(), 0);
  }
  ptx::fence_barrier_init();
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::take_registers<160>();
    return Consumer<Product>(args, memory, warp).run();
  }
  ptx::give_up_registers<32>();
  if (warp < kConsumerWarps + kLoaders) {
    const ByteRingProducer ring(memory + kEntriesAt, kRingBytes - (args.out.residual.is_boxed() ? kBoxesBytes : 0));
    Loader<Product>(ring, memory + kRingAt, args.x, args.weight, args.tiles, warp - kConsumerWarps).run(queue);
  } else if (warp == kConsumerWarps + kLoaders) {
    queue.schedule(args.tiles, args.weight);
  } else {
    queue.add_terms(args.out);
  }
}

template <Split How, int Height>
void launch_height(const Problem& problem, const PrefillArguments& args, const Context& context) {
  const LaunchShape shape{
      .grid = dim3(std::min(args.tiles.count, device_info(problem.device().index).multiprocessors), args.tiles.splits),
      .block = dim3(kConsumers + kGroupThreads),
      .shared_bytes = kQueueAt + TileQueue::kBytes,
      .dependent = args.tiles.counter == nullptr};
  with_x_type(problem, [&]<class T>(T /*type*/) {
    if constexpr (sizeof(T) == 1) {
      if (promotes(problem)) return launch<prefill_kernel<Product<T, Height, How, true>>>(shape, context, args);
    }
    launch<prefill_kernel<Product<T, Height, How, false>>>(shape, context, args);
  });
}

template <Split How>
void launch_prefill(const Problem& problem, const PrefillArguments& args, const Context& context) {
  if (args.weight.height == 64) return launch_height<How, 64>(problem, args, context);
  if (args.weight.height == 32) return launch_height<How, 32>(problem, args, context);
  launch_height<How, 16>(problem, args, context);
}

}  // namespace nullskip::cuda::block
