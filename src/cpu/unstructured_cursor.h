// How the unstructured kernels walk a weight in Layout::cpu.
//
// Each feature keeps a cursor, and goes on through one window of columns after the other. A step is never cut: it
// may begin anywhere in a window, and x is staged kReach columns beyond that for each step that a kernel takes at once.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "formats/unstructured_layout.h"

namespace nullskip::cpu {

inline constexpr std::int64_t kReach = 128;
static_assert(kReach >= unstructured::kStepEntries * unstructured::kLongestGap);

struct Cursor {
  // A last step of padding alone is left out, since its column may lie before the window.
  static Cursor of(const unstructured::Entries& weight, std::int64_t feature) {
    const std::int32_t first = weight.starts()[feature];
    const std::int32_t end = weight.starts()[feature + 1];
    return {first, end - (weight.geometry().gapped() && end > first && weight.gaps()[end - 1] == 0 ? 1 : 0), -1};
  }

  std::int32_t next;  // a step, or in CSR an entry
  std::int32_t end;
  std::int32_t column;  // of the entry before, in a gapped row
};

// For TiledKernel.
inline std::int64_t entries_before(const Problem& problem, std::int64_t feature) {
  const std::int64_t unit = problem.weight.format.gapped ? unstructured::kStepEntries : 1;
  return unit * unstructured::Entries(problem.weight).starts()[feature];
}

inline double million_entries(const Problem& problem) {
  return 1e-6 * static_cast<double>(problem.weight.format.entries);
}

}  // namespace nullskip::cpu
