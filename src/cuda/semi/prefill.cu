// The rows of Hopper's 2:4 prefill kernel (prefill_kernel.cuh).
#include <algorithm>

#include "cuda/semi/kernels.h"
#include "cuda/semi/prefill_kernel.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda::semi {
namespace {

// The largest tile leaves no registers for the general epilogue, for widened codes, or for promoted sums.
template <class Tile>
constexpr bool kIsLargest = Tile::kGroupBands > 1;

// Promoted sums take the registers twice, so their tiles are narrower.
template <class Tile, class Body>
auto with_step(const Problem& problem, Body body) {
  return with_mode<true>(problem, [&]<class X, class How>(X, How) {
    using Fitting = std::conditional_t<How::value == Mode::widened, cuda::Tile<2, 1, 256>, cuda::Tile<2, 1, 192>>;
    return body(Step<X, How::value, std::conditional_t<How::value == Mode::direct, Tile, Fitting>>{});
  });
}

template <class Step>
Waves schedule_for(const Problem& problem) {
  const WeightTiles weight(problem, Step::kColumns);
  // With its CTAs out of step, the smaller tile seldom gains, and takes up to 29% longer on an H100.
  const bool short_rows = kIsLargest<typename Step::Tile> && weight.steps <= 32;
  return make_schedule({.out = static_cast<int>(problem.out()),
                        .tokens = static_cast<int>(problem.tokens()),
                        .ctas = device_info(problem.device().index).multiprocessors,
                        .tile_features = Step::Tile::kFeatures,
                        .wide = Step::Tile::kTokens,
                        .granule = kBoxTokens,
                        .overhead_tokens = 48,
                        .reading_tokens = Step::kMode == Mode::widened ? 2 : 3,
                        .feature_tile_bytes = std::int64_t{weight.steps} * Step::kWeightBytes,
                        .short_rows = short_rows,
                        .token_bytes = std::int64_t{weight.steps} * Step::kBoxes * kBoxRowBytes});
}

template <class Step, template <class, class> class Epilogue>
void launch_mappable(const Problem& problem, const Context& context) {
  constexpr int kSharedBytes = kRingBytes<Step> + Epilogue<Step, PrefillRing<Step>>::kSharedBytes;
  static_assert(kSharedBytes <= hopper_shared_bytes(1));
  const Schedule schedule = schedule_for<Step>(problem).schedule;
  const PrefillArguments args{make_tensor_map(problem.x, schedule.wide), make_tensor_map(problem.x, schedule.narrow),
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
  if (problem.x.dtype != problem.weight.format.dtype) return "it needs x in the weight's type";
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
    const double load_us = (Step::kWeightBytes + width * kBoxRowBytes) / 138e3;
    const double row_us =
        width * (Step::kMode == Mode::promoted ? 7.25e-6 : 6.4e-6) + (Step::kMode == Mode::widened ? 5.6e-4 : 0);
    const double finish_us = Tile::kFeatures * width * (sizeof(typename Step::Input) == 1 ? 7.1e-5 : 3.9e-5);
    return weight.steps * std::max(0.2, load_us + Tile::kFeatures * row_us) + finish_us;
  };
  const double wide_us = wide_waves * tile_us(schedule.wide);
  const double narrow_us = narrow_waves * tile_us(schedule.narrow);
  const double read_us = 1.2 * weight.read_us();
  const bool read_twice = wide_waves > 0 && narrow_waves > 0 && weight.bytes() > kCachedBytes;
  return 2.5 + (read_twice ? overlapped(wide_us, read_us) + overlapped(narrow_us, read_us)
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
