// Plain loops, which the compiler vectorizes. A row is read twice, the second time from the cache.
#include "cpu/kernels/quantize.h"

#include <algorithm>
#include <type_traits>

#include "cpu/tiling.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {
namespace {

// A stride that the compiler knows.
constexpr std::integral_constant<std::int64_t, 1> kContiguous;

template <class T>
std::uint32_t largest_of(const T* values, auto stride, std::int64_t count) {
  std::uint32_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(to_float(values[i * stride])));
  return largest;
}

template <class T, class Code>
void convert(const T* values, auto stride, float factor, Code* codes, auto step, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) codes[i * step] = from_float<Code>(to_float(values[i * stride]) * factor);
}

}  // namespace

void write_codes(const MatrixView& values, float factor, const MutableMatrixView& codes) {
  with_float_type(values.dtype, [&]<class T>(T) {
    with_code_type(codes.dtype, [&]<class Code>(Code) {
      const T* from = static_cast<const T*>(values.data);
      Code* to = static_cast<Code*>(codes.data);
      if (values.col_stride == 1 && codes.col_stride == 1) {
        convert(from, kContiguous, factor, to, kContiguous, codes.cols);
      } else {
        convert(from, values.col_stride, factor, to, codes.col_stride, codes.cols);
      }
    });
  });
}

float quantize_row(const MatrixView& values, const MutableMatrixView& codes) {
  const std::uint32_t largest = with_float_type(values.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(values.data);
    return values.col_stride == 1 ? largest_of(from, kContiguous, values.cols)
                                  : largest_of(from, values.col_stride, values.cols);
  });
  const Quantizer quantizer(largest, codes.dtype);
  write_codes(values, quantizer.factor(), codes);
  return quantizer.scale();
}

float quantize_token(const MatrixView& x, const MutableMatrixView& codes, std::int64_t token) {
  if (x.cols == 0) return Quantizer(0, codes.dtype).scale();
  return quantize_row(window(x, token, {0, x.cols}), window(codes, token, {0, x.cols}));
}

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
