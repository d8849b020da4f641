#include "api/kernel_track.h"

#include <algorithm>

namespace nullskip {
namespace {

// Codes spread as those of a quantized token do, and their scales bring them back to about 1.
Problem with_operands(Problem problem, Rig& rig) {
  const float deviation = is_float(problem.x.dtype) ? 1 : problem.x.dtype == DType::int8 ? 32 : 112;
  Output& output = problem.output;
  problem.x = rig.normal(problem.x, 0, deviation);
  if (output.x_scale.data != nullptr) output.x_scale = rig.normal(output.x_scale, 1 / deviation, 0.125F / deviation);
  output.y = rig.zeros(output.y);
  return problem;
}

// The scales lie within the weight.
Problem with_weight_at(const void* copy, Problem problem) {
  if (const float* scales = problem.output.row_scales) {
    problem.output.row_scales =
        static_cast<const float*>(copy) + (scales - static_cast<const float*>(problem.weight.data));
  }
  problem.weight.data = copy;
  return problem;
}

}  // namespace

KernelTrack::KernelTrack(const Problem& problem, std::span<const Trial> field, Rig& rig)
    : rig_(rig),
      problem_(with_operands(problem, rig)),
      check_(problem_, rig.runner()),
      rotation_(problem.tokens(), problem.weight.bytes, field.front().estimated_us) {
  std::size_t workspace_bytes = 0;
  for (const Trial& trial : field) {
    workspace_bytes = std::max(workspace_bytes, trial.choice.workspace_bytes(problem_));
  }
  rig.reserve_workspace(workspace_bytes);
  copies_ = rig.copies(problem.weight.data, problem.weight.bytes, rotation_.copies);
}

std::optional<std::size_t> KernelTrack::enter(const Choice& choice) {
  const auto call = [this, choice](int number, const Context& context) {
    choice.launch(with_weight_at(copies_[number % copies_.size()], problem_), context);
  };
  if (!check_.passes([&] { call(0, rig_.context()); })) return std::nullopt;
  return rig_.add_lane(rotation_.calls, call);
}

}  // namespace nullskip
