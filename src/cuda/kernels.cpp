#include "cuda/block/kernels.h"

#include <span>
#include <vector>

#include "cuda/backend.h"
#include "cuda/semi/kernels.h"
#include "cuda/unstructured/kernels.h"

namespace nullskip::cuda {

KernelTable kernels() {
  static const std::vector<const Kernel*> table = [] {
    std::vector<const Kernel*> rows;
    const auto add = [&](std::span<const Kernel> family) {
      for (const Kernel& row : family) rows.push_back(&row);
    };
    rows.push_back(&semi::kStream);
    add(semi::kDecode);
    rows.insert(rows.end(), {&semi::kPrefill256x192, &semi::kPrefill128x256});
    add(semi::kSm80Decode);
    add(semi::kSm80Prefill);
    rows.insert(rows.end(), {&semi::kPlainDecode, &semi::kPlainPrefill});
    add(block::kDecode);
    add(block::kSm80Decode);
    add(block::kPrefill);
    add(block::kSm80Prefill);
    add(block::kPlain);
    add(unstructured::kDecode);
    rows.push_back(&unstructured::kScatter);
    add(unstructured::kExpand);
    rows.push_back(&unstructured::kPlain);
    return rows;
  }();
  return table;
}

}  // namespace nullskip::cuda
