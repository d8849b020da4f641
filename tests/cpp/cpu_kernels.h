// The CPU's kernels that take a call.
#pragma once

#include <string_view>
#include <vector>

#include "nullskip/nullskip.h"

namespace nullskip::test {

// Of every level that this machine has, and the reference first.
inline std::vector<const char*> kernels_for(const Linear& call) {
  std::vector<const char*> names;
  for (const Candidate& row : explain(call)) {
    if (row.refusal != nullptr) continue;
    names.insert(std::string_view(row.kernel).ends_with(".reference") ? names.begin() : names.end(), row.kernel);
  }
  return names;
}

}  // namespace nullskip::test
