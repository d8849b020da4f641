#include "formats/semi.h"

#include <algorithm>

#include "core/message.h"

namespace nullskip::semi {
namespace {

// A double holds the sums of int8 products exactly.
double dot(const Problem& problem, std::int64_t token, std::int64_t feature) {
  const Strips weight(problem.weight);
  double sum = 0;
  for (std::int64_t strip = 0; strip * kStripColumns < problem.in(); ++strip) {
    const Strip content = weight.read(feature, strip);
    for (int slot = 0; slot < kStripSlots; ++slot) {
      const std::int64_t column = strip * kStripColumns + content.column(slot);
      if (column < problem.in()) sum += double{content.values[slot]} * load(problem.x, token, column);
    }
  }
  return sum;
}

void launch(const Problem& problem, const Context& /*context*/) {
  for (std::int64_t token = 0; token < problem.tokens(); ++token) {
    for (std::int64_t feature = 0; feature < problem.out(); ++feature) {
      const double sum = dot(problem, token, feature);
      if (problem.output.y.dtype == DType::int32) {
        problem.output.finish(token, feature, static_cast<std::int32_t>(sum));
      } else {
        problem.output.finish(token, feature, static_cast<float>(sum));
      }
    }
  }
}

double estimated_us(const Problem& problem) {
  constexpr double kLastResortUs = 1000;
  return kLastResortUs +
         2e-3 * static_cast<double>(problem.tokens()) * static_cast<double>(problem.out() * problem.in());
}

}  // namespace

const Kernel kReference{"semi.cpu.reference", Pattern::semi, DeviceKind::cpu, supports_all,
                        no_workspace,         estimated_us,  launch};

void report(const char* operation, Fault fault, const Format& format, DType dtype) {
  const std::int64_t row = fault.row();
  const std::int64_t column = fault.column();
  switch (fault.code()) {
    case kBadPlaces:
      fail(Status::invalid_value, operation, "the packed weight is damaged: the two places of row ", row, ", columns ",
           column, "-", column + kGroupColumns - 1, " do not ascend");
    case kDirtyPadding: report_dirty_padding(operation, fault, format);
    case kThreeNonZeros:
    case kFourNonZeros:
      fail(Status::invalid_value, operation, "row ", row, ", columns ", column, "-",
           std::min(column + kGroupColumns, format.in) - 1, " hold ", fault.code() == kThreeNonZeros ? 3 : 4,
           " non-zeros, but 2:4 allows 2; call prune() first");
    default: report_value(operation, fault, dtype);
  }
}

}  // namespace nullskip::semi
