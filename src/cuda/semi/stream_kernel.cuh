// 2:4 for up to eight tokens, with as little as possible before the first load and after the last. In a model, a call
// follows another library's kernel, and so pays for its start and its end in full.
//
// There is no tensor map, no producer and no cluster. CTAs take panels of 16 rows in turn, so that together they sweep
// the weight from end to end. A CTA's warps take a panel's steps (panel_step.cuh) in turn, each through a ring of its
// own, and their sums meet once, at the end. Shared memory holds the rings, then all of x, and then those sums.
//
// A ring of registers would need no shared memory, but ptxas has a warp wait for all of its loads at once.
#pragma once

#include "core/kernel.h"
#include "cuda/epilogue_rows.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/semi/panel_step.cuh"

namespace nullskip::cuda::semi {

inline constexpr int kStreamWarps = 16;
inline constexpr int kStreamThreads = kStreamWarps * kWarpThreads;
inline constexpr int kStreamSlots = 3;  // of a warp
inline constexpr int kWarpRingBytes = kStreamSlots * kPanelSlotBytes;
inline constexpr int kPanelPairs = kPanelRows / 2;

struct StreamProblem {
  const std::byte* weight;
  MatrixView x;
  Output output;
  int ctas;    // a multiple of kBandPanels, so that a CTA has the same panel of each of its bands
  int panels;  // that every CTA has
  int longer;  // how many CTAs have one more
  int steps;   // of a panel
  int x_pitch;
  int prefetch_bytes;  // for each CTA
  bool aligned;        // whether x can be copied a group at a time
};

// blockIdx.y is the problem.
struct StreamArguments {
  StreamProblem problems[kMostTogether];
};

// The warps' sums, as [panel][token][warp][row].
struct PanelSums {
  static constexpr int kWarpBytes = kPanelRows * sizeof(float);
  static constexpr int kTokenBytes = (kStreamWarps + 1) * kWarpBytes;  // the padding spreads them over all banks

  u32 memory;
  int tokens;

  NULLSKIP_DEVICE void write(int panel, int warp, const float (&sums)[4]) const {
    const int token = lane_index() % 4 * 2;
    const u32 mine = memory + (panel * tokens + token) * kTokenBytes + warp * kWarpBytes + lane_index() / 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (token + i % 2 < tokens) ptx::store_float(mine + i % 2 * kTokenBytes + i / 2 * 32, sums[i]);
    }
  }

  // Thread t has a pair of rows of the (t / kPanelPairs)-th panel and token.
  [[nodiscard]] NULLSKIP_DEVICE float2 total() const {
    const u32 mine = memory + thread_index() / kPanelPairs * kTokenBytes + thread_index() % kPanelPairs * 8;
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < kStreamWarps; ++warp) {
      const float2 part = ptx::load_pair(mine + warp * kWarpBytes);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
  }
};

// Starts to copy x, with its groups in their places and zeros up to `columns`.
NULLSKIP_DEVICE void stage_x(u32 to, const StreamProblem& problem, int columns) {
  const MatrixView& x = problem.x;
  const auto* row = static_cast<const std::uint16_t*>(x.data);
  const int in = static_cast<int>(x.cols);
#pragma unroll 1
  for (int token = 0; token < static_cast<int>(x.rows); ++token, row += x.row_stride, to += problem.x_pitch) {
    u32 at = to + 2 * kGroupColumns * place_of_group(threadIdx.x);
    constexpr int kStride = kGroupColumns * kStreamThreads;
    if (problem.aligned) {
#pragma unroll 1
      for (int column = kGroupColumns * thread_index(); column < columns; column += kStride, at += 2 * kStride) {
        ptx::copy_pair(at, row + (column < in ? column : 0), column < in);
      }
      continue;
    }
#pragma unroll 2
    for (int column = kGroupColumns * thread_index(); column < columns; column += kStride, at += 2 * kStride) {
      std::array<std::uint16_t, kGroupColumns> group;
#pragma unroll
      for (int i = 0; i < kGroupColumns; ++i) group[i] = column + i < in ? row[(column + i) * x.col_stride] : 0;
      ptx::store_pair(at, std::bit_cast<float2>(group));
    }
  }
}

// Copies a warp's steps: `turns` of each of its CTA's panels.
template <class W>
class StepCopier {
  using Step = PanelStep<W>;
  static constexpr int kTurnBytes = kStreamWarps * Step::kBandBytes;

 public:
  NULLSKIP_DEVICE StepCopier(const StreamProblem& problem, int warp, int panels, int turns)
      : values_(problem.weight + u64{blockIdx.x / kBandPanels * problem.steps + warp} * Step::kBandBytes +
                Step::values_at(blockIdx.x % kBandPanels)),
        to_places_(Step::places_at(blockIdx.x % kBandPanels) - Step::values_at(blockIdx.x % kBandPanels)),
        to_next_panel_(std::int64_t{problem.ctas / kBandPanels} * problem.steps * Step::kBandBytes -
                       (turns - 1) * kTurnBytes),
        turns_(turns),
        left_(panels * turns) {}

  // Closes a group of copies, which after the last step is empty.
  NULLSKIP_DEVICE void copy_next(u32 slot) {
    if (left_-- > 0) Step::copy(slot, values_, values_ + to_places_);
    ptx::commit_copies();
    const bool ends_panel = ++turn_ == turns_;
    values_ += ends_panel ? to_next_panel_ : kTurnBytes;
    turn_ = ends_panel ? 0 : turn_;
  }

  [[nodiscard]] NULLSKIP_DEVICE bool is_done() const { return left_ <= 0; }

 private:
  const std::byte* values_;
  int to_places_;
  std::int64_t to_next_panel_;
  int turns_;
  int left_;
  int turn_ = 0;
};

// The first of the two features that this thread finishes, or one beyond y.
NULLSKIP_DEVICE int finished_feature(const StreamProblem& problem, int warp, int panels) {
  const int tokens = static_cast<int>(problem.x.rows);
  const int none = static_cast<int>(problem.output.y.cols);
  if (warp * kWarpThreads >= panels * tokens * kPanelPairs) return none;  // spares most warps the division
  const int panel = static_cast<int>(threadIdx.x / kPanelPairs / tokens);
  if (panel >= panels) return none;
  return (static_cast<int>(blockIdx.x) + panel * problem.ctas) * kPanelRows + thread_index() % kPanelPairs * 2;
}

// The bounds leave half of the registers to other kernels that start early.
template <class W, class X>
__global__ void __launch_bounds__(kStreamThreads, 2) stream_kernel(const __grid_constant__ StreamArguments args) {
  using Step = PanelStep<W>;
  extern __shared__ __align__(128) std::byte memory[];
  const StreamProblem& problem = args.problems[blockIdx.y];
  const int cta = static_cast<int>(blockIdx.x);
  if (cta >= problem.ctas) return;
  if (thread_index() == kStreamThreads - 1 && problem.prefetch_bytes > 0) {
    ptx::bulk_prefetch(problem.weight + cta * problem.prefetch_bytes, problem.prefetch_bytes);
  }
  const int warp = warp_index();
  const int tokens = static_cast<int>(problem.x.rows);
  const int panels = problem.panels + (cta < problem.longer ? 1 : 0);
  const int turns = static_cast<int>(static_cast<u32>(problem.steps - warp + kStreamWarps - 1) / kStreamWarps);
  const u32 ring = shared_address(memory) + warp * kWarpRingBytes;
  const u32 staged = shared_address(memory) + kStreamWarps * kWarpRingBytes;
  const PanelSums panel_sums{staged + tokens * problem.x_pitch, tokens};
  StepCopier<W> copier(problem, warp, panels, turns);
  ptx::wait_for_previous_kernel();

  copier.copy_next(ring);
  stage_x(staged, problem, problem.steps * Step::kColumns);
  ptx::commit_copies();
#pragma unroll
  for (int slot = 1; slot < kStreamSlots; ++slot) copier.copy_next(ring + slot * kPanelSlotBytes);
  const int feature = finished_feature(problem, warp, panels);
  prefetch_terms(problem.output, feature);
  ptx::wait_for_groups<kStreamSlots - 1>();
  __syncthreads();

  // Lanes beyond the tokens read the last again, and their sums are dropped.
  const u32 x = staged + min(lane_index() % 8, tokens - 1) * problem.x_pitch + lane_index() / 8 * 16;
  u32 slot = ring;
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel) {
    float sums[4] = {};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      ptx::wait_for_groups<kStreamSlots - 1>();
      __syncwarp();
      const Step step(slot);
      __syncwarp();
      copier.copy_next(slot);
      if (copier.is_done()) ptx::start_next_kernel();
      step.template multiply<X>(sums, x + (turn * kStreamWarps + warp) * 2 * Step::kColumns);
      slot = slot + kPanelSlotBytes == ring + kWarpRingBytes ? ring : slot + kPanelSlotBytes;
    }
    panel_sums.write(panel, warp, sums);
  }
  const PairFinisher finish(problem.output, feature);
  __syncthreads();

  if (feature >= problem.output.y.cols) return;
  float2 total[] = {panel_sums.total()};
  finish({thread_index() / kPanelPairs % tokens, 1, tokens}, total);
}

}  // namespace nullskip::cuda::semi
