#include "api/tuner.h"

#include <algorithm>
#include <cmath>

#include "api/double.h"
#include "api/kernel_track.h"
#include "api/linear.h"
#include "nullskip/tune.h"

namespace nullskip {
namespace {

constexpr const char* kTune = "tune";
constexpr std::int64_t kMostTokens = (std::int64_t{1} << 31) - 1;
constexpr std::int64_t kMostDenseWeights = std::int64_t{1} << 31;

MutableMatrixView stand_in(const Workload& workload, std::int64_t rows, std::int64_t cols) {
  alignas(16) static std::byte nothing;
  return {&nothing, workload.dtype, rows, cols, workload.weight.device};
}

bool is_empty(const Problem& problem) { return problem.out() == 0 || problem.in() == 0; }

Together planned(std::span<const Problem> checked, Dispatcher& dispatcher) {
  Together together(dispatcher);
  if (checked.size() == 1) {
    together.add(checked[0]);
  } else {
    together.add(Factors{checked[0], checked[1]});
  }
  return together;
}

Tuning tune(const Workload& workload, const Context& context) {
  const Tuner tuner(workload, {context});
  const auto [trials, saved] = tuner.search();
  const Tuner::Times times = tuner.times();
  Tuning tuning{times.kernels[0], workload.second ? times.kernels[1] : nullptr, times.us, times.untuned_us, 0, saved};
  for (const std::vector<Trial>& of_factor : trials) {
    for (const Trial& trial : of_factor) tuning.wrong += trial.us ? 0 : 1;
  }
  return tuning;
}

}  // namespace

Tuner::Tuner(const Workload& workload, const Means& means, Dispatcher& dispatcher)
    : workload_(workload),
      means_(means),
      dispatcher_(dispatcher),
      x_(stand_in(workload, workload.tokens, workload.weight.format.in)),
      y_(stand_in(workload, workload.tokens, workload.second.value_or(workload.weight).format.out)) {
  if (workload.tokens < 1 || workload.tokens > kMostTokens) {
    fail(Status::invalid_value, kTune, "the token count is ", workload.tokens, ", but must be from 1 to ", kMostTokens);
  }
  if (!is_float(workload.dtype)) {
    fail(Status::invalid_type, kTune, "x is ", workload.dtype, ", but must be float32, float16 or bfloat16; tuning a ",
         "weight with `activations` also serves an x that is 8-bit already");
  }
  Check(kTune, "the weight", device()).weight("the weight", workload.weight);
  for (const Problem& problem : checked(workload, x_, y_)) problems_.push_back(kernel_problem(problem));
  const Runner on_device(device(), means.context);
  if (device().kind == DeviceKind::cuda && cuda::is_capturing(means.context.stream)) {
    fail(Status::invalid_value, kTune, "a CUDA graph is being captured; tune before the capture begins");
  }
}

std::vector<Problem> Tuner::checked(const Workload& workload, const MatrixView& x, const MutableMatrixView& y) const {
  const Threads& threads = means_.context.threads;
  if (!workload.second) return {checked_problem({x, workload.weight, y}, threads, means_.dense)};
  const DoubleLinear call{x, workload.weight, *workload.second, workload.shift, y};
  const auto [first, second] = checked_factors(call, intermediate_type(call), threads, means_.dense);
  return {first, second};
}

std::string Tuner::key() const {
  std::string key;
  for (const Problem& problem : problems_) key += dispatcher_.key(problem) + '\n';
  return key;
}

std::vector<Trial> Tuner::hold(Contest contest, const Problem& problem, double hopeless) const {
  const std::vector<Trial> field = entrants(dispatcher_.table(), problem, hopeless);
  if (field.empty() || is_empty(problem)) return {};
  Rig rig(device(), means_.context, means_.allocator);
  KernelTrack track(problem, field, rig);
  return contest(field, track);
}

Tuner::Search Tuner::search() const {
  if (forced_kernel(dispatcher_.table()) != nullptr) return {.saved = false};
  Search search;
  for (const Problem& problem : problems_) {
    const std::vector<Trial>& results = search.trials.emplace_back(hold(race, problem, kHopeless));
    if (results.empty()) continue;
    if (!results.front().us) {
      fail(Status::internal_error, kTune, results.front().choice.kernel->name,
           " gives a wrong result, and so does each other candidate, for ", dispatcher_.key(problem));
    }
    if (!dispatcher_.keep(problem, record_of(results))) search.saved = false;
  }
  return search;
}

Tuner::Trials Tuner::survey(double hopeless) const {
  Trials trials;
  for (const Problem& problem : problems_) trials.push_back(hold(nullskip::survey, problem, hopeless));
  return trials;
}

Tuner::Times Tuner::times() const {
  Times times{};
  bool is_untuned = true;
  double estimated_us = 0;
  for (const Problem& problem : problems_) {
    const Decision decision = dispatcher_.decide(problem);
    times.kernels.push_back(decision.choice.kernel->name);
    is_untuned = is_untuned && decision.is_untuned();
    estimated_us += decision.untuned->estimated_us(problem);
  }

  Dispatcher untuned(dispatcher_.table());
  Rig rig(device(), means_.context, means_.allocator);
  const MatrixView x = rig.normal(x_, 0, 1);
  const MutableMatrixView y = rig.zeros(y_);
  const std::vector<Problem> problems = checked(workload_, x, y);
  rig.reserve_workspace(
      std::max(planned(problems, dispatcher_).workspace_bytes(), planned(problems, untuned).workspace_bytes()));

  const WeightView& first = workload_.weight;
  const WeightView second = workload_.second.value_or(WeightView{});
  const Rotation rotation(workload_.tokens, first.bytes + second.bytes, estimated_us);
  const std::vector<const void*> firsts = rig.copies(first.data, first.bytes, rotation.copies);
  const std::vector<const void*> seconds =
      rig.copies(second.data, second.bytes, workload_.second ? rotation.copies : 1);
  const auto add_lane = [&](Dispatcher* dispatcher) {
    return rig.add_lane(rotation.calls, [&, dispatcher](int number, const Context& context) {
      Workload copy = workload_;
      copy.weight.data = firsts[number % firsts.size()];
      if (copy.second) copy.second->data = seconds[number % seconds.size()];
      planned(checked(copy, x, y), *dispatcher).run(context);
    });
  };

  const std::optional<std::size_t> dense = add_dense_lane(rig, x, y, estimated_us);
  std::vector<std::size_t> lanes{add_lane(&dispatcher_)};
  if (!is_untuned) lanes.push_back(add_lane(&untuned));
  if (dense) lanes.push_back(*dense);
  const std::vector<double> us = median_us(rig, lanes);
  times.us = us[0];
  times.untuned_us = us[is_untuned ? 0 : 1];
  if (dense) times.dense_us = us.back();
  return times;
}

std::optional<std::size_t> Tuner::add_dense_lane(Rig& rig, const MatrixView& x, const MutableMatrixView& y,
                                                 double estimated_us) const {
  const std::int64_t weights = y.cols * x.cols;
  if (means_.dense_rival == nullptr || weights == 0 || weights > kMostDenseWeights) return std::nullopt;
  MatrixView weight = stand_in(workload_, y.cols, x.cols);
  try {
    weight = rig.normal(weight, 0, 1 / std::sqrt(static_cast<float>(x.cols)));
  } catch (const Error& error) {
    if (error.status() != Status::out_of_memory) throw;
    return std::nullopt;
  }
  const auto bytes = static_cast<std::size_t>(weights * size_of(weight.dtype));
  const Rotation rotation(workload_.tokens, bytes, estimated_us);
  const std::vector<const void*> copies = rig.copies(weight.data, bytes, rotation.copies);
  return rig.add_lane(rotation.calls, [=, multiply = means_.dense_rival](int number, const Context& /*context*/) {
    MatrixView copy = weight;
    copy.data = copies[number % copies.size()];
    multiply(x, copy, {}, 1, y);
  });
}

Tuning tune(const WeightView& weight, DType dtype, std::int64_t tokens, const Context& context) {
  return tune({weight, std::nullopt, 0, dtype, tokens}, context);
}

Tuning tune(const WeightView& first, const WeightView& second, std::int32_t shift, DType dtype, std::int64_t tokens,
            const Context& context) {
  return tune({first, second, shift, dtype, tokens}, context);
}

}  // namespace nullskip
