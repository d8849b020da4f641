// The row of the 2:4 stream kernel (stream_kernel.cuh). A launch takes as many tokens as fit, and any others follow.
#include <algorithm>
#include <cmath>

#include "cuda/cost.h"
#include "cuda/launch.cuh"
#include "cuda/semi/kernels.h"
#include "cuda/semi/step.cuh"
#include "cuda/semi/stream_kernel.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda::semi {
namespace {

constexpr int kRingsBytes = kStreamWarps * kWarpRingBytes;

double weight_bytes(const Problem& problem) {
  return static_cast<double>(nullskip::semi::Geometry(problem.weight.format).strips_end());
}

// How a problem is spread over CTAs.
class StreamConfig {
 public:
  explicit StreamConfig(const Problem& problem)
      : geometry_(problem.weight.format),
        device_(device_info(problem.device().index)),
        tokens_(
            static_cast<int>(std::min({problem.tokens(), std::int64_t{ptx::kPanelTokens},
                                       (device_.shared_bytes - kRingsBytes) / (x_pitch() + PanelSums::kTokenBytes)}))) {
  }

  [[nodiscard]] int tokens() const { return tokens_; }  // of a launch
  [[nodiscard]] std::int64_t columns() const { return geometry_.strips() * nullskip::semi::kStripColumns; }
  [[nodiscard]] std::int64_t x_pitch() const { return 2 * columns() + 16; }  // which puts the tokens in different banks
  [[nodiscard]] int panels() const { return static_cast<int>(geometry_.rows() / kPanelRows); }

  [[nodiscard]] std::int64_t shared_bytes(int cta_panels) const {
    return kRingsBytes + tokens_ * (x_pitch() + std::int64_t{cta_panels} * PanelSums::kTokenBytes);
  }

  // A CTA needs shared memory for its sums, and a thread for each pair of its results.
  [[nodiscard]] int most_panels() const {
    const std::int64_t room = (device_.shared_bytes - shared_bytes(0)) / PanelSums::kTokenBytes;
    return static_cast<int>(std::min<std::int64_t>(room, kStreamThreads / kPanelPairs)) / tokens_;
  }

  // One for each of `share` of the multiprocessors, or as many waves of those as the panels need.
  [[nodiscard]] int ctas(double share = 1) const {
    const int wave =
        kBandPanels * std::max(1, static_cast<int>(std::lround(share * device_.multiprocessors)) / kBandPanels);
    return std::min(panels(), round_up(ceil_div(panels(), most_panels()), wave));
  }

 private:
  nullskip::semi::Geometry geometry_;
  const DeviceInfo& device_;
  int tokens_;
};

const char* supports(const Problem& problem) {
  if (const char* reason = supports_hopper(problem)) return reason;
  if (size_of(problem.x.dtype) != 2) return "it needs x in 16 bits";
  if (problem.tokens() > 1024) return "it takes at most 1024 tokens";
  return StreamConfig(problem).tokens() == 0 ? "so many inputs do not fit in shared memory" : nullptr;
}

bool has_aligned_groups(const MatrixView& x) {
  return x.col_stride == 1 && reinterpret_cast<std::uintptr_t>(x.data) % (2 * kGroupColumns) == 0 &&
         x.cols % kGroupColumns == 0 && (x.rows == 1 || x.row_stride % kGroupColumns == 0);
}

double estimated_us(const Problem& problem) {
  const auto real = [](auto count) { return static_cast<double>(count); };
  const StreamConfig config(problem);
  const int ctas = config.ctas();
  const double waves = ceil_div(ctas, device_info(problem.device().index).multiprocessors);
  const double x_us = real(config.tokens() * config.x_pitch()) / (has_aligned_groups(problem.x) ? 64e3 : 8e3);
  const double cta_us = 2.3 + weight_bytes(problem) / config.panels() * ceil_div(config.panels(), ctas) / 58e3;
  const double launch_us = waves * x_us + overlapped(waves * cta_us, 1.1 + weight_bytes(problem) / kDramBytesPerUs);
  return real(ceil_div<std::int64_t>(problem.tokens(), config.tokens())) * launch_us;
}

// For a problem that has `share` of a launch's weights.
template <class W>
StreamProblem stream_problem(const Problem& problem, double share) {
  // About what memory delivers while one kernel gives way to the next. With more, a call that could not start early
  // would find its own first loads queued behind it.
  constexpr double kPrefetchBytes = 3 << 20;
  const StreamConfig config(problem);
  const int ctas = config.ctas(share);
  const double prefetched = std::min(weight_bytes(problem), share * kPrefetchBytes);
  return {.weight = static_cast<const std::byte*>(problem.weight.data),
          .x = problem.x,
          .output = problem.output,
          .ctas = ctas,
          .panels = config.panels() / ctas,
          .longer = config.panels() % ctas,
          .steps = static_cast<int>(config.columns() / PanelStep<W>::kColumns),
          .x_pitch = static_cast<int>(config.x_pitch()),
          .prefetch_bytes = static_cast<int>(prefetched / ctas) / 128 * 128,
          .aligned = has_aligned_groups(problem.x)};
}

template <class W, class X>
void launch_typed(std::span<const Problem> problems, const Context& context) {
  double all_bytes = 0;
  for (const Problem& problem : problems) all_bytes += weight_bytes(problem);
  const auto part = [&](const Problem& problem) {
    return stream_problem<W>(problem, weight_bytes(problem) / all_bytes);
  };
  const StreamProblem first = part(problems[0]);
  StreamArguments args{{first, first, first}};
  // With over half of the shared memory, two CTAs never land on one multiprocessor while another has none.
  LaunchShape shape{.grid = dim3(0, problems.size()),
                    .block = dim3(kStreamThreads),
                    .shared_bytes = hopper_shared_bytes(2) + 1024,
                    .dependent = true};
  for (std::size_t i = 0; i < problems.size(); ++i) {
    if (i > 0) args.problems[i] = part(problems[i]);
    const StreamConfig config(problems[i]);
    const int ctas = args.problems[i].ctas;
    shape.grid.x = std::max<unsigned>(shape.grid.x, ctas);
    shape.shared_bytes =
        std::max(shape.shared_bytes, static_cast<int>(config.shared_bytes(ceil_div(config.panels(), ctas))));
  }
  launch<stream_kernel<W, X>>(shape, context, args);
}

void launch_fitting(std::span<const Problem> problems, const Context& context) {
  with_16_bit_type(problems[0].x.dtype, [&]<class X>(X /*x*/) {
    const DType stored = problems[0].weight.format.dtype;
    if (size_of(stored) == 2) return launch_typed<X, X>(problems, context);
    with_code_type(stored, [&]<class W>(W /*code*/) { launch_typed<W, X>(problems, context); });
  });
}

void launch_together(std::span<const Problem> problems, const Context& context) {
  int most = ptx::kPanelTokens;
  for (const Problem& problem : problems) most = std::min(most, StreamConfig(problem).tokens());
  if (most == problems[0].tokens()) return launch_fitting(problems, context);
  for (const Problem& problem : problems) {
    for (std::int64_t first = 0; first < problem.tokens(); first += most) {
      const Problem part = some_tokens(problem, first, most);
      launch_fitting({&part, 1}, context);
    }
  }
}

void launch_one(const Problem& problem, const Context& context) { launch_together({&problem, 1}, context); }

}  // namespace

constinit const Kernel kStream{.name = "semi.sm90.stream",
                               .pattern = Pattern::semi,
                               .device = DeviceKind::cuda,
                               .supports = supports,
                               .workspace_bytes = no_workspace,
                               .estimated_us = estimated_us,
                               .launch = launch_one,
                               .launch_together = launch_together};

}  // namespace nullskip::cuda::semi
