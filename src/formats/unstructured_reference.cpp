#include "formats/unstructured_reference.h"

#include "formats/unstructured_rows.h"

namespace nullskip::unstructured {
namespace {

// One sum, taken in double precision. Codes count unscaled.
float dot(const MatrixView& x, const Entries& weight, std::int64_t token, std::int64_t feature) {
  double sum = 0;
  each_non_zero(weight, feature, [&](int column, double value) { sum += value * load(x, token, column); });
  return static_cast<float>(sum);
}

void launch(const Problem& problem, const Context& /*context*/) {
  const Entries weight(problem.weight);
  for (std::int64_t token = 0; token < problem.tokens(); ++token) {
    for (std::int64_t feature = 0; feature < problem.out(); ++feature) {
      problem.output.finish(token, feature, dot(problem.x, weight, token, feature));
    }
  }
}

double estimated_us(const Problem& problem) {
  constexpr double kLastResortUs = 1000;
  constexpr double kTermUs = 1e-2;
  const auto terms = static_cast<double>(problem.weight.format.entries + problem.out() + problem.in());
  return kLastResortUs + kTermUs * static_cast<double>(problem.tokens()) * terms;
}

}  // namespace

const Kernel kReference{.name = "unstructured.cpu.reference",
                        .pattern = Pattern::unstructured,
                        .device = DeviceKind::cpu,
                        .supports = supports_all,
                        .workspace_bytes = no_workspace,
                        .estimated_us = estimated_us,
                        .launch = launch,
                        .takes_sum_factor = true};

}  // namespace nullskip::unstructured
