#include "api/quantize.h"

#include <optional>

#include "api/check.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace nullskip {

void launch_quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
                     const Context& context) {
  if (x.device.kind == DeviceKind::cuda) {
    cuda::quantize(x, codes, scales, context);
  } else {
    cpu::quantize(x, codes, scales, context);
  }
}

double quantize_us(const MatrixView& x, int threads) {
  constexpr double kLaunchUs = 2;
  constexpr double kGpuBytesPerUs = 2.8e6;
  constexpr double kCoreBytesPerUs = 4e3;
  const double bytes = static_cast<double>(x.rows) * static_cast<double>(x.cols * (size_of(x.dtype) + 1));
  return x.device.kind == DeviceKind::cuda ? kLaunchUs + bytes / kGpuBytesPerUs : bytes / (kCoreBytesPerUs * threads);
}

void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context) {
  constexpr const char* kQuantize = "quantize";
  const Check check(kQuantize, "x", x.device);
  check.input("x", x, x.rows, x.cols);
  check.output("the output", codes, x.rows, x.cols, kCodes);
  if (scales.dtype != DType::float32) {
    fail(Status::invalid_type, kQuantize, "the scale is ", scales.dtype, ", but must be float32");
  }
  check.output("the scale", scales, 1, x.rows);
  check.apart("the output", MatrixView(codes), "x", x);
  check.apart("the scale", MatrixView(scales), "x", x);
  check.apart("the scale", MatrixView(scales), "the output", MatrixView(codes));
  if (x.rows == 0) return;
  std::optional<cuda::DeviceGuard> guard;
  if (x.device.kind == DeviceKind::cuda) guard.emplace(x.device.index);
  launch_quantize(x, codes, scales, context);
}

}  // namespace nullskip
