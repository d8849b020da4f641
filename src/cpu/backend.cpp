#include "cpu/backend.h"

#include <algorithm>
#include <vector>

#include "core/threads.h"
#include "cpu/levels.h"
#include "cpu/processor.h"
#include "formats/block_reference.h"
#include "formats/semi.h"
#include "formats/unstructured_reference.h"

namespace nullskip::cpu {
namespace {

constexpr std::int64_t kTaskElements = 1 << 16;

// By Level.
#ifdef __x86_64__
constexpr const LevelCode* kLevels[] = {&portable::kCode, &avx2::kCode, &avx512::kCode};
#else
constexpr const LevelCode* kLevels[] = {&portable::kCode};
#endif

}  // namespace

const LevelCode& level_code() { return *kLevels[static_cast<int>(level())]; }

KernelTable kernels() {
  static const std::vector<const Kernel*> table = [] {
    std::vector<const Kernel*> rows;
    for (const Kernel* reference : {&semi::kReference, &block::kReference, &unstructured::kReference}) {
      for (std::size_t level = std::size(kLevels); level-- > 0;) {  // the highest wins a tie
        for (const Kernel* row : kLevels[level]->kernels) {
          if (row->pattern == reference->pattern) rows.push_back(row);
        }
      }
      rows.push_back(reference);
    }
    return rows;
  }();
  return table;
}

BackendInfo describe() { return {true, name(level()), processor_name()}; }

void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context) {
  const std::int64_t task_tokens = ceil_div(kTaskElements, std::max<std::int64_t>(x.cols, 1));
  const auto quantize_token = level_code().quantize_token;
  parallel_for(context.threads, ceil_div(x.rows, task_tokens), [&](std::int64_t task) {
    const std::int64_t end = std::min((task + 1) * task_tokens, x.rows);
    for (std::int64_t token = task * task_tokens; token < end; ++token) {
      store(scales, 0, token, quantize_token(x, codes, token));
    }
  });
}

void run(const Gate& gate, const Context& context) {
  with_float_type(gate.dtype, [&]<class T>(T /*type*/) {
    parallel_for(context.threads, ceil_div(gate.count, kTaskElements), [&](std::int64_t task) {
      const std::int64_t first = task * kTaskElements;
      T* values = static_cast<T*>(gate.values) + first;
      std::transform(values, values + std::min(kTaskElements, gate.count - first),
                     static_cast<const T*>(gate.gates) + first, values, [](T value, T by) { return gated(value, by); });
    });
  });
}

}  // namespace nullskip::cpu
