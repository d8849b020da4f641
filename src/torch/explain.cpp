// Plans a call as the ops do, for the Python package's `explain`. The C ABI cannot: it has no doubles, and it knows
// nothing of torch's dense product.
#include <algorithm>
#include <cmath>

#include "api/c_arguments.h"
#include "api/double.h"
#include "api/linear.h"
#include "torch/dense.h"

namespace nullskip::torch {

// python/nullskip/_native.py mirrors these two.
// NOLINTBEGIN(misc-use-internal-linkage): exported functions take them
struct Verdict {
  const char* kernel;
  Reason reason;
  Settings settings;
};

struct CandidateRow {
  const char* kernel;
  const char* refusal;
  double estimated_us;
  double measured_us;  // NaN unless tuning timed it
};
// NOLINTEND(misc-use-internal-linkage)

namespace {

// Returns the end of the rows that it wrote.
CandidateRow* explain_factor(const Problem& checked, Verdict& verdict, CandidateRow* rows) {
  const Problem problem = kernel_problem(checked);
  const Decision decision = main_dispatcher().decide(problem);
  verdict = {decision.choice.kernel->name, decision.reason, decision.choice.settings};
  std::vector<Timing> timings;
  if (decision.reason == Reason::tuned) timings = main_dispatcher().record(problem).value_or(TuningRecord{}).timings;
  for (const Candidate& row : candidates(checked)) {
    const auto timing = std::ranges::find(timings, row.kernel, &Timing::kernel);
    const bool measured = row.refusal == nullptr && timing != timings.end();
    *rows++ = {row.kernel, row.refusal, row.estimated_us, measured ? timing->us : NAN};
  }
  return rows;
}

}  // namespace

// No part of the C ABI. The first five arguments are nullskip_plan's. For a double, `weight` is the first factor, and
// otherwise `second` is null. Each factor gets one of `verdicts`, and nullskip_kernel_count() of `rows`.
extern "C" NULLSKIP_API nullskip_status nullskip_torch_explain(
    const nullskip_matrix* x, const nullskip_weight* weight, const nullskip_matrix* y,
    const nullskip_epilogue* epilogue, const nullskip_context* context, const nullskip_weight* second,
    std::int32_t shift, Verdict* verdicts, std::size_t* workspace_bytes, CandidateRow* rows) {
  return guarded("explain", [&](const Arguments& in) {
    const Linear call = in.call(x, weight, y, epilogue);
    const Threads threads = in.context(context).threads;
    const DenseProduct dense = dense_product(call.weight.device);
    Together together;
    if (second == nullptr) {
      const Problem problem = checked_problem(call, threads, dense);
      together.add(problem);
      explain_factor(problem, verdicts[0], rows);
    } else {
      const DoubleLinear both{call.x, call.weight, in.weight(second), shift, call.y, call.epilogue};
      const Factors factors = checked_factors(both, intermediate_type(both), threads, dense);
      together.add(factors);
      explain_factor(factors.second, verdicts[1], explain_factor(factors.first, verdicts[0], rows));
    }
    *workspace_bytes = together.workspace_bytes();
  });
}

}  // namespace nullskip::torch
