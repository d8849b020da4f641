// The rows of the block prefill kernel (prefill_kernel.cuh). The workspace holds a staged x, then widened values, then
// the counter of tiles or the partial sums.
#include <algorithm>
#include <vector>

#include "cuda/block/kernels.h"
#include "cuda/block/prefill_config.cuh"
#include "cuda/block/prefill_launch.cuh"
#include "cuda/block/widen.h"
#include "cuda/staging.h"

namespace nullskip::cuda::block {
namespace {

// Whether the copy engine should read x along its tokens, as it lies in `W @ dense`.
bool is_feature_major(const MatrixView& x) {
  return size_of(x.dtype) == 2 && !is_mappable(x) && is_mappable(transposed(x));
}

Staging staging(const Problem& problem) { return {problem, is_mappable(problem.x) || is_feature_major(problem.x)}; }

int most_splits(const Problem& problem, const PrefillConfig& whole) {
  return staging(problem).bytes() > 0 || problem.group_scales.any() ? 1 : whole.most_splits();
}

template <Split How, int MostBands>
PrefillConfig config_for(const Problem& problem) {
  const PrefillConfig whole(problem, How, MostBands);
  const int most = most_splits(problem, whole);
  if (most == 1) return whole;
  if (problem.settings.splits > 0) return whole.with_splits(problem.settings.splits);
  return std::ranges::min({whole, whole.with_splits(most / 2), whole.with_splits(most)}, {},
                          [&](const PrefillConfig& config) { return prefill_us(problem, config); });
}

template <Split How, int MostBands>
std::vector<Settings> alternatives(const Problem& problem) {
  const PrefillConfig own = config_for<How, MostBands>(problem);
  const int most = most_splits(problem, own);
  std::vector<Settings> all;
  for (const int count : {1, most / 4, most / 2, 3 * most / 4, most}) {
    const Settings other{.splits = own.with_splits(count).splits};
    if (other.splits != own.splits && std::ranges::count(all, other) == 0) all.push_back(other);
  }
  return all;
}

StepX step_x(const Problem& problem, const PrefillConfig& config) {
  const bool feature_major = is_feature_major(problem.x);
  // Any further rows are stale, and reach only sums that are dropped.
  const int rows =
      feature_major ? config.width : static_cast<int>(std::min<std::int64_t>(config.width, problem.tokens()));
  StepX x{.map = feature_major ? make_tensor_map(transposed(problem.x), kBoxColumns) : make_tensor_map(problem.x, rows),
          .scale_map = {},
          .bytes = rows * kBoxRowBytes,
          .room = (config.by_bands ? config.shape.tokens : config.width) * kBoxRowBytes,
          .feature_major = feature_major};
  if (const MatrixView& scales = problem.group_scales.x; scales.data != nullptr) {
    x.scale_map = make_unswizzled_tensor_map(transposed(scales), kStepGroups, config.shape.tokens);
  }
  return x;
}

PrefillArguments arguments(const Problem& problem, const PrefillConfig& config, const Cells& cells, int* counter) {
  const Blocks weight(problem.weight);
  const Tiles tiles{.order = weight.order(),
                    .masks = weight.masks(),
                    .counter = config.counts() ? counter : nullptr,
                    .mask_words = static_cast<int>(weight.geometry().mask_words()),
                    .bands = config.bands,
                    .tile_bands = config.tile_bands,
                    .across = config.across,
                    .count = config.tiles() / config.splits,
                    .width = config.width,
                    .splits = config.splits,
                    .split_words = config.split_words(),
                    .split_pitch = PartialSums(problem, config.splits).pitch()};
  return {step_x(problem, config), cells, tiles, PartOutput(problem)};
}

template <Split How, int MostBands>
std::size_t workspace_bytes(const Problem& problem) {
  const PrefillConfig config = config_for<How, MostBands>(problem);
  const std::size_t rest = config.splits > 1 ? PartialSums(problem, config.splits).bytes()
                           : config.counts() ? sizeof(int)
                                             : 0;
  return staging(problem).bytes() + widened_bytes(problem) + rest;
}

template <Split How, int MostBands>
void launch_any(const Problem& problem, const Context& context) {
  std::byte* const widened = context.workspace.data() + staging(problem).bytes();
  std::byte* const rest = widened + widened_bytes(problem);
  Cells cells{Blocks(problem.weight)};
  if (widened_bytes(problem) > 0) {
    widen(problem, widened, context);
    cells.values = widened;
  }
  if (const PrefillConfig config = config_for<How, MostBands>(problem); config.splits > 1) {
    const PartialSums sums(problem, config.splits);
    launch_prefill<How>(problem, arguments(sums.bare_problem(rest), config, cells, nullptr), context);
    return sums.finish(rest, context);
  }
  auto* const counter = reinterpret_cast<int*>(rest);
  staging(problem).for_each_pass(context, [&](const Problem& pass, const Context& /*context*/) {
    const PrefillConfig config(pass, How, MostBands);
    if (config.counts()) {
      check(cudaMemsetAsync(counter, 0, sizeof *counter, static_cast<cudaStream_t>(context.stream)),
            "clearing a counter");
    }
    launch_prefill<How>(pass, arguments(pass, config, cells, counter), context);
  });
}

const char* supports(const Problem& problem) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;  // coordinates and tiles are counted in 32 bits
  if (const char* reason = supports_hopper(problem)) return reason;
  if (problem.tokens() > kMost || problem.tokens() / kPartSide * (problem.out() / kBandRows + 1) > kMost) {
    return "it takes at most 2^30 tokens and tiles";
  }
  if (problem.group_scales.x.data != nullptr && !is_mappable(problem.x)) {
    return "it needs aligned rows with group scales";
  }
  return nullptr;
}

template <Split How, int MostBands>
double estimated_us(const Problem& problem) {
  const double widen_us = widened_bytes(problem) > 0 ? 2 + 3 * value_bytes(problem) / kDramBytesPerUs : 0;
  return widen_us + staging(problem).estimated_us(
                        [](const Problem& pass) { return prefill_us(pass, config_for<How, MostBands>(pass)); });
}

template <Split How, int MostBands>
constexpr Kernel row(const char* name) noexcept {
  return {.name = name,
          .pattern = Pattern::block,
          .device = DeviceKind::cuda,
          .supports = supports,
          .workspace_bytes = workspace_bytes<How, MostBands>,
          .estimated_us = estimated_us<How, MostBands>,
          .launch = launch_any<How, MostBands>,
          .takes_group_scales = true,
          .alternatives = alternatives<How, MostBands>};
}

}  // namespace

constinit const std::array<Kernel, 5> kPrefill{
    row<Split::tokens, 4>("block.sm90.prefill.256x192"), row<Split::tokens, 2>("block.sm90.prefill.128x192"),
    row<Split::tokens, 1>("block.sm90.prefill.64x192"), row<Split::bands, 3>("block.sm90.prefill.192x256"),
    row<Split::bands, 1>("block.sm90.prefill.64x256")};

}  // namespace nullskip::cuda::block
