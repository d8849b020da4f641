// The faults that the values of any pattern can have.
#pragma once

#include <cstdint>

#include "core/message.h"
#include "core/scalar.h"
#include "formats/sweep.h"

namespace nullskip {

// Fault codes. A pattern's own follow them.
inline constexpr int kBadScale = 1;
inline constexpr int kOverflow = 2;
inline constexpr int kNotFinite = 3;

// The smallest magnitude that rounds to infinity.
inline std::uint32_t overflow_bits(DType dtype) {
  if (dtype == DType::float16) return magnitude_bits(65520.0F);
  return dtype == DType::bfloat16 ? kInfinityBits - 0x8000U : kInfinityBits;
}

// Finds what cannot go from a source of one type into a weight of another.
class ValueScreen {
 public:
  ValueScreen(DType from, DType to)
      : overflow_bits_(overflow_bits(to)),
        finite_only_(!is_float(from) || !is_float(to)),
        keeps_codes_(!is_float(to) && from == to) {}

  [[nodiscard]] NULLSKIP_HOST_DEVICE static Fault of_scale(std::int64_t row, float scale) {
    return magnitude_bits(scale) < kInfinityBits ? Fault{} : Fault::at(row, 0, kBadScale);
  }

  [[nodiscard]] NULLSKIP_HOST_DEVICE Fault of_value(std::int64_t row, std::int64_t column, float value,
                                                    float scale) const {
    if (magnitude_bits(value) >= kInfinityBits) return finite_only_ ? Fault::at(row, column, kNotFinite) : Fault{};
    const bool fits = keeps_codes_ || magnitude_bits(value * scale) < overflow_bits_;
    return fits ? Fault{} : Fault::at(row, column, kOverflow);
  }

 private:
  std::uint32_t overflow_bits_;
  bool finite_only_;
  bool keeps_codes_;
};

// For what a ValueScreen found. `dtype` is the type that the values were meant to take.
[[noreturn]] inline void report_value(const char* operation, Fault fault, DType dtype) {
  if (fault.code() == kBadScale) {
    fail(Status::invalid_value, operation, "the scale of row ", fault.row(), " is not finite");
  }
  if (fault.code() == kOverflow) {
    fail(Status::invalid_value, operation, "the value at row ", fault.row(), ", column ", fault.column(), " overflows ",
         dtype, "; choose a wider type");
  }
  if (is_float(dtype)) {
    fail(Status::invalid_value, operation, "the code at row ", fault.row(), ", column ", fault.column(), " is a NaN");
  }
  fail(Status::invalid_value, operation, "the value at row ", fault.row(), ", column ", fault.column(),
       " is not finite, so ", dtype, " cannot hold it; choose a float type");
}

[[noreturn]] inline void report_dirty_padding(const char* operation, Fault fault, const Format& format) {
  fail(Status::invalid_value, operation, "the packed weight is damaged: it has a non-zero at row ", fault.row(),
       ", column ", fault.column(), ", outside its shape [", format.out, ", ", format.in, "]");
}

}  // namespace nullskip
