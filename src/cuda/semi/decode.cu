// 2:4 for few tokens on Hopper, where the time goes into reading the weight once.
//
// A CTA computes one tile over a share of the inputs, so that even a small layer keeps every multiprocessor loading.
// The CTAs of a cluster then add their partial sums through distributed shared memory, in a fixed order. Layers that
// share a launch lay their tiles end to end.
//
// Memory would idle between two calls, so each lets the next kernel start as it issues its last load, and that kernel
// begins by having its first weights fetched into L2. Unlike an early load, this is safe even if the previous kernel
// writes the weight, because L2 is where all writes meet.
#include "cuda/epilogue_rows.cuh"
#include "cuda/gathered_x.cuh"
#include "cuda/launch.cuh"
#include "cuda/semi/decode_config.cuh"
#include "cuda/semi/kernels.h"
#include "cuda/semi/mainloop.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda::semi {
namespace {

struct DecodeProblem {
  CUtensorMap x_map;
  MatrixView x;
  Output output;
  WeightTiles weight;
};

struct Arguments {
  int width;     // tokens in a box of x; any further rows of a slot are stale, and reach only sums that are dropped
  bool gathers;  // x bypasses the ring
  int slots;
  int prefetch_steps;
  int first_tiles[kMostTogether];  // past the grid for a problem that is absent
  DecodeProblem problems[kMostTogether];
};

template <class Step>
using DecodeRing = Ring<Step::kSlotBytes, Step::Tile::kWarps, RoundRobin>;

// Promoted sums take the registers twice, for which three warpgroups of 128 tokens have no room.
template <Mode How, class Asked>
using DecodeTile =
    std::conditional_t<How == Mode::promoted && (Asked::kGroups * Asked::kTokens > 256), Tile<3, 1, 96>, Asked>;

// A step of one widened tile is so small that its latency would set the pace, so it takes two where x is small too.
template <class X, Mode How, class Tile>
using DecodeStep = Step<X, How, DecodeTile<How, Tile>, How == Mode::widened && Tile::kTokens <= 64 ? 2 : 1>;

// Promoting costs nothing beside the wait for memory, so fast_accum changes nothing here.
template <class Tile, class Body>
auto with_step(const Problem& problem, Body body) {
  return with_mode<false>(problem, [&]<class X, class How>(X, How) { return body(DecodeStep<X, How::value, Tile>{}); });
}

// This CTA's part of the grid [splits][feature tiles][token tiles].
template <class Tile>
struct Share {
  int rank = static_cast<int>(blockIdx.x);
  int splits = static_cast<int>(gridDim.x);
  const DecodeProblem& problem;
  Placement tile;
  int begin;
  int end;

  NULLSKIP_DEVICE explicit Share(const Arguments& args) : Share(args, static_cast<int>(blockIdx.y)) {}

 private:
  static_assert(kMostTogether == 3);

  NULLSKIP_DEVICE Share(const Arguments& args, int y)
      : Share(args, y,
              y >= args.first_tiles[2]   ? 2
              : y >= args.first_tiles[1] ? 1
                                         : 0) {}

  NULLSKIP_DEVICE Share(const Arguments& args, int y, int index)
      : problem(args.problems[index]),
        tile{(y - args.first_tiles[index]) * Tile::kFeatures, static_cast<int>(blockIdx.z) * Tile::kTokens, args.width},
        begin(problem.weight.steps * rank / splits),
        end(problem.weight.steps * (rank + 1) / splits) {}
};

// Tokens go round the cluster's CTAs, and each adds up all the partial sums of its own.
template <class Pair, class Tile>
NULLSKIP_DEVICE void reduce(SumRows<Tile> rows, const PairFinisher& finish, const Share<Tile>& share, int end) {
  using Rows = SumRows<Tile>;
  constexpr int kBatch = Tile::kTokens < 8 * Rows::kRowsPerPass ? Tile::kTokens / Rows::kRowsPerPass : 8;
  constexpr int kRanksAtOnce = 16 / kBatch;  // 16 loads in flight
  TokenBatch tokens{share.tile.token + Rows::my_row() * share.splits + share.rank, Rows::kRowsPerPass * share.splits,
                    end};
#pragma unroll 1
  for (; tokens.has(0); tokens.first = tokens[kBatch]) {
    Pair sums[kBatch] = {};
#pragma unroll 1
    for (int first = 0; first < share.splits; first += kRanksAtOnce) {
      Pair parts[kRanksAtOnce][kBatch] = {};
#pragma unroll
      for (int rank = 0; rank < kRanksAtOnce; ++rank) {
        if (first + rank == share.splits) break;
        const Rows peer{ptx::peer_address(rows.memory, first + rank)};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (!tokens.has(i)) continue;
          parts[rank][i] = std::bit_cast<Pair>(ptx::load_pair_from_peer(peer.my_pair(tokens[i] - share.tile.token)));
        }
      }
#pragma unroll
      for (const auto& part : parts) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[i] = {sums[i].x + part[i].x, sums[i].y + part[i].y};
      }
    }
    finish(tokens, sums);
  }
}

template <class Step>
__global__ void __launch_bounds__(Step::Tile::kThreads + kWarpThreads)
    decode_kernel(const __grid_constant__ Arguments args) {
  using Tile = typename Step::Tile;
  extern __shared__ __align__(kSlotAlignment) std::byte memory[];
  DecodeRing<Step> ring(shared_address(memory), RoundRobin(args.slots));
  const Share<Tile> share(args);
  const DecodeProblem& problem = share.problem;
  const int warp = warp_index();
  if (warp == Tile::kWarps && ptx::elect_one()) {
    const int bytes = min(args.prefetch_steps, share.end - share.begin) * Step::kBandBytes;
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band)
      ptx::bulk_prefetch(problem.weight.at<Step>(share.tile, band, share.begin), bytes);
    if (!args.gathers) ptx::prefetch_map(problem.x_map);
  }
  ring.initialize(warp);
  ptx::wait_for_previous_kernel();

  if (warp == Tile::kWarps) {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int step = share.begin; step < share.end; ++step)
      load_step<Step, ptx::Reuse::unlikely>(ring, problem.x_map, problem.weight, share.tile, step);
    ptx::start_next_kernel();
    return;  // the cluster's barrier does not wait for threads that have exited
  }

  const PairFinisher finish(problem.output, share.tile.feature + SumRows<Tile>::my_feature());
  if (sizeof(typename Step::Input) == 1 && thread_index() < Tile::kTokens)
    finish.prefetch(share.tile.token + thread_index());
  typename Step::Sums sums;
  begin_sums<Step>(sums);
  const int steps = share.end - share.begin;
  const bool gathers = kMayGather<Step> && args.gathers;
  const GatheredX gathered(shared_address(memory) + gathered_offset<Step>(args.slots),
                           static_cast<int>(problem.x.rows));
  if (gathers) gathered.gather<Tile::kThreads>(problem.x, share.begin * Step::kBoxes, steps * Step::kBoxes);
  multiply<Step, Tile::kTokens>(sums, ring, problem.weight, steps, warp / kGroupWarps,
                                [&](u32 slot, int step, int slice) {
                                  return gathers ? gathered.operand(step * Step::kColumns + slice * kBoxColumns / 2)
                                                 : XInSlot<Step>{}(slot, step, slice);
                                });

  const SumRows<Tile> rows{shared_address(memory)};
  ptx::named_sync(1, Tile::kThreads);  // the rows take the place of the ring
  rows.template write<Tile::kTokens>(sums, 0, warp / kGroupWarps);
  ptx::cluster_sync_shared();
  reduce<PairOf<typename Step::Sum>>(rows, finish, share,
                                     min(share.tile.token + Tile::kTokens, static_cast<int>(problem.output.y.rows)));
  ptx::cluster_sync_shared();  // peers may still be reading this CTA's rows
}

template <class Step>
void launch_unstaged(std::span<const Problem> problems, const Context& context) {
  const DecodeConfig<Step> config(problems);
  const auto part = [&](const Problem& problem) {
    return DecodeProblem{config.gathers ? CUtensorMap{} : make_tensor_map(problem.x, config.width), problem.x,
                         problem.output, WeightTiles(problem, Step::kColumns)};
  };
  const DecodeProblem first = part(problems[0]);
  Arguments args{.width = config.gathers ? 0 : config.width,
                 .gathers = config.gathers,
                 .slots = config.slots(),
                 .prefetch_steps = config.prefetch_steps(),
                 .first_tiles = {0, config.feature_tiles, config.feature_tiles},
                 .problems = {first, first, first}};
  for (std::size_t i = 1; i < problems.size(); ++i) {
    args.first_tiles[i] = args.first_tiles[i - 1] + config.feature_tiles_of(args.problems[i - 1].weight);
    args.problems[i] = part(problems[i]);
  }
  const LaunchShape shape{.grid = dim3(config.splits, config.feature_tiles, config.token_tiles),
                          .block = dim3(Step::Tile::kThreads + kWarpThreads),
                          .shared_bytes = config.shared_bytes(),
                          .cluster = config.splits,
                          .dependent = true};
  launch<decode_kernel<Step>>(shape, context, args);
}

template <class Step>
Staging staging(const Problem& problem) {
  return {problem, is_mappable(problem.x) || DecodeConfig<Step>(problem).gathers};
}

template <class Tile>
void launch_any(const Problem& problem, const Context& context) {
  with_step<Tile>(problem, [&]<class Step>(Step /*step*/) {
    staging<Step>(problem).for_each_pass(context, [](const Problem& part, const Context& rest) {
      launch_unstaged<Step>({&part, 1}, rest);
    });
  });
}

template <class Tile>
void launch_together(std::span<const Problem> problems, const Context& context) {
  if (std::ranges::all_of(problems, is_mappable, &Problem::x)) {
    return with_step<Tile>(problems[0], [&]<class Step>(Step /*step*/) { launch_unstaged<Step>(problems, context); });
  }
  for (const Problem& problem : problems) launch_any<Tile>(problem, context);
}

template <class Tile>
std::size_t workspace_bytes(const Problem& problem) {
  return with_step<Tile>(problem, [&]<class Step>(Step /*step*/) { return staging<Step>(problem).bytes(); });
}

template <class Tile>
std::vector<Settings> alternatives(const Problem& problem) {
  return with_step<Tile>(problem,
                         [&]<class Step>(Step /*step*/) { return DecodeConfig<Step>(problem).alternatives(); });
}

const char* supports(const Problem& problem) {
  if (const char* reason = supports_hopper(problem)) return reason;
  return problem.tokens() > 1024 ? "it takes at most 1024 tokens" : nullptr;
}

template <class Tile>
double estimated_us(const Problem& problem) {
  return with_step<Tile>(
      problem, [&]<class Step>(Step /*step*/) { return staging<Step>(problem).estimated_us(decode_us<Step>); });
}

template <class Tile>
constexpr Kernel row(const char* name) noexcept {
  return {.name = name,
          .pattern = Pattern::semi,
          .device = DeviceKind::cuda,
          .supports = supports,
          .workspace_bytes = workspace_bytes<Tile>,
          .estimated_us = estimated_us<Tile>,
          .launch = launch_any<Tile>,
          .launch_together = launch_together<Tile>,
          .alternatives = alternatives<Tile>};
}

}  // namespace

constinit const std::array<Kernel, 11> kDecode{
    row<Tile<1, 1, 16>>("semi.sm90.decode.64x16"),    row<Tile<2, 1, 16>>("semi.sm90.decode.128x16"),
    row<Tile<3, 1, 16>>("semi.sm90.decode.192x16"),   row<Tile<1, 1, 32>>("semi.sm90.decode.64x32"),
    row<Tile<2, 1, 32>>("semi.sm90.decode.128x32"),   row<Tile<1, 1, 64>>("semi.sm90.decode.64x64"),
    row<Tile<2, 1, 64>>("semi.sm90.decode.128x64"),   row<Tile<3, 1, 64>>("semi.sm90.decode.192x64"),
    row<Tile<1, 1, 128>>("semi.sm90.decode.64x128"),  row<Tile<2, 1, 128>>("semi.sm90.decode.128x128"),
    row<Tile<3, 1, 128>>("semi.sm90.decode.192x128"),
};

}  // namespace nullskip::cuda::semi
