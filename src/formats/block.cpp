#include "formats/block.h"

namespace nullskip::block {

void report(const char* operation, Fault fault, const Format& format, DType dtype) {
  if (fault.code() == kDirtyPadding) report_dirty_padding(operation, fault, format);
  report_value(operation, fault, dtype);
}

}  // namespace nullskip::block
