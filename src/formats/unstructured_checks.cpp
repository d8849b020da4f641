#include "formats/unstructured_checks.h"

#include "core/message.h"

namespace nullskip::unstructured {

void report(const char* operation, Fault fault, const Format& format) {
  constexpr Status kStatus = Status::invalid_value;
  constexpr const char* kDamaged = "the packed weight is damaged: ";
  const std::int64_t row = fault.row();
  switch (fault.code()) {
    case kOutside:
      fail(kStatus, operation, kDamaged, "row ", row, " has a column outside its shape [", format.out, ", ", format.in,
           "]");
    case kUnordered: fail(kStatus, operation, kDamaged, "the columns of row ", row, " do not ascend");
    case kBadEnd: fail(kStatus, operation, kDamaged, "the gaps of row ", row, " do not end in its last step");
    case kDirtyPadding: fail(kStatus, operation, kDamaged, "row ", row, " has a non-zero after its end");
    case kBadRun: fail(kStatus, operation, kDamaged, "a run that begins in row ", row, " has the wrong start");
    case kDirtyShare: fail(kStatus, operation, kDamaged, "an unused run or slot of share ", row, " is not zero");
    default: report_value(operation, fault, format.dtype);
  }
}

}  // namespace nullskip::unstructured
