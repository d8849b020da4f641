// The way from a checked call to its kernel. Two passes may surround that, and their matrices lead the workspace:
//
// - A float x that the weight wants in 8 bits is quantized first, and the kernel sees its codes and scales.
// - If the pattern's kernels take no sum_factor, they write float32 sums, and a sweep applies the factor and the rest.
#pragma once

#include <cstddef>

#include "api/kernel_table.h"
#include "core/kernel.h"

namespace nullskip {

// What a kernel will see of a checked call, but for addresses in the workspace.
Problem kernel_problem(const Problem& checked);

class Launcher {
 public:
  Launcher() = default;
  explicit Launcher(const Problem& checked, Dispatcher& dispatcher = main_dispatcher());

  [[nodiscard]] Plan plan() const { return {decision_.choice.kernel->name, workspace_bytes_}; }

  // The kernel that would run without tuning, if no pass surrounds it. Otherwise null.
  [[nodiscard]] const Kernel* untuned_bare_kernel() const { return bare_ ? decision_.untuned : nullptr; }

  // Goes back to that kernel, which is not null. `checked` is the call that was planned.
  void drop_tuning(const Problem& checked);

  // `checked` is the call that was planned, with its real addresses.
  void launch(const Problem& checked, const Context& context) const;

 private:
  void choose_for(const Problem& problem, Dispatcher& dispatcher);

  Decision decision_;
  bool bare_ = true;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace nullskip
