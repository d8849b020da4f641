#include "api/launcher.h"

#include <algorithm>

#include "api/quantize.h"
#include "api/runner.h"
#include "api/scratch.h"
#include "formats/finish.h"

namespace nullskip {
namespace {

bool wants_codes(const Problem& checked) { return checked.weight.format.activations && is_float(checked.x.dtype); }

bool wants_finish(const Problem& checked) {
  return checked.output.sum_factor != 1 && std::ranges::none_of(kernel_table(), [&](const Kernel* kernel) {
           return kernel->takes_sum_factor && kernel->pattern == checked.weight.format.pattern &&
                  kernel->device == checked.device().kind;
         });
}

bool is_bare(const Problem& checked) { return !wants_codes(checked) && !wants_finish(checked); }

// The kernel's problem, and the matrices of the passes. Those of a pass that is not wanted have null data.
struct Surrounded {
  Scratch scratch;
  Problem problem;
  MutableMatrixView codes;
  MutableMatrixView scales;
  Finish finish = {};

  explicit Surrounded(const Problem& checked, std::byte* workspace = nullptr)
      : scratch(checked.device(), workspace), problem(checked) {
    if (wants_finish(checked)) {
      problem.output = {.y = scratch.activations(DType::float32, checked.tokens(), checked.out()),
                        .row_scales = checked.output.row_scales,
                        .x_scale = checked.output.x_scale};
      finish = {problem.output.y, checked.output};
      finish.output.row_scales = nullptr;
      finish.output.x_scale = {};
    }
    if (wants_codes(checked)) {
      codes = scratch.activations(checked.weight.format.dtype, checked.tokens(), checked.in());
      scales = scratch.scales(checked.tokens(), 1);
      problem.x = codes;
      problem.output.x_scale = scales;
    }
  }
};

}  // namespace

Problem kernel_problem(const Problem& checked) { return is_bare(checked) ? checked : Surrounded(checked).problem; }

Launcher::Launcher(const Problem& checked, Dispatcher& dispatcher) : bare_(is_bare(checked)) {
  if (bare_) {
    choose_for(checked, dispatcher);
  } else {
    const Surrounded surrounded(checked);
    choose_for(surrounded.problem, dispatcher);
    workspace_bytes_ += surrounded.scratch.bytes();
  }
}

void Launcher::choose_for(const Problem& problem, Dispatcher& dispatcher) {
  decision_ = dispatcher.decide(problem);
  workspace_bytes_ = decision_.choice.workspace_bytes(problem);
}

void Launcher::drop_tuning(const Problem& checked) {
  if (decision_.is_untuned()) return;
  decision_.choice = {decision_.untuned};
  workspace_bytes_ = decision_.choice.workspace_bytes(checked);
}

void Launcher::launch(const Problem& checked, const Context& context) const {
  if (checked.tokens() == 0 || checked.out() == 0) return;
  const Runner run(checked.device(), context);
  if (bare_) return decision_.choice.launch(checked, context);

  const auto [scratch, problem, codes, scales, finish] = Surrounded(checked, context.workspace.data());
  if (codes.data != nullptr) launch_quantize(checked.x, codes, transposed(scales), context);
  decision_.choice.launch(problem, scratch.rest(context));
  if (finish.sums.data != nullptr) run(finish);
}

}  // namespace nullskip
