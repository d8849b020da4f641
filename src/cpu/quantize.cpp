// A task takes whole tokens. It reads each twice, the second time from the cache.
#include "cpu/quantize.h"

#include <algorithm>

#include "core/threads.h"
#include "cpu/tiling.h"

namespace nullskip::cpu {
namespace {

constexpr std::int64_t kTaskElements = 1 << 16;

// Returns the scale.
template <class T>
float quantize_token(const MatrixView& x, const MutableMatrixView& codes, std::int64_t token) {
  if (x.cols == 0) return Quantizer(0, codes.dtype).scale();
  const T* values = static_cast<const T*>(x.data) + token * x.row_stride;
  return with_stride(x.col_stride, [&](auto stride) {
    const Quantizer quantizer = quantizer_for(values, stride, x.cols, codes.dtype);
    write_codes(values, stride, quantizer.factor(), window(codes, token, {0, x.cols}));
    return quantizer.scale();
  });
}

}  // namespace

void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context) {
  const std::int64_t task_tokens = ceil_div(kTaskElements, std::max<std::int64_t>(x.cols, 1));
  with_float_type(x.dtype, [&]<class T>(T) {
    parallel_for(context.threads, ceil_div(x.rows, task_tokens), [&](std::int64_t task) {
      run_vectorized([&] {
        const std::int64_t end = std::min((task + 1) * task_tokens, x.rows);
        for (std::int64_t token = task * task_tokens; token < end; ++token) {
          store(scales, 0, token, quantize_token<T>(x, codes, token));
        }
      });
    });
  });
}

}  // namespace nullskip::cpu
