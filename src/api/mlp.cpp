// The workspace holds the hidden layer and its group scales. What follows them serves first one layer, then the other.
#include "api/mlp.h"

#include <algorithm>
#include <limits>

#include "api/check.h"
#include "api/kernel_table.h"
#include "api/quantize.h"
#include "formats/block_reference.h"

namespace nullskip {
namespace {

constexpr const char* kMlp = "mlp";

bool takes_group_scales(const Problem& layer) {
  const Format& format = layer.weight.format;
  return format.pattern == Pattern::block && format.activations == DType::int8;
}

// Infinite unless a kernel that is meant for use can run the layer.
double best_us(const Problem& checked) {
  const Problem problem = kernel_problem(checked);
  const Kernel* kernel = cheapest_kernel(kernel_table(), problem);
  if (kernel == nullptr || kernel == &block::kReference) return std::numeric_limits<double>::infinity();
  return kernel->estimated_us(problem);
}

}  // namespace

PlannedMlp::PlannedMlp(const Mlp& call, const Threads& threads, DenseProduct dense)
    : plain_(checked_layers(call, threads, dense)),
      uses_group_scales_(prefers_group_scales()),
      planned_(placed(uses_group_scales_)),
      first_(planned_.first),
      second_(planned_.second) {}

PlannedMlp::Layers PlannedMlp::checked_layers(const Mlp& call, const Threads& threads, DenseProduct dense) {
  check_factors(call.x, call.first);
  const Check check(kMlp, "the first weight", call.first.device);
  check.weight("the second weight", call.second);
  if (call.first.format.out != call.second.format.in) {
    fail(Status::invalid_value, kMlp, "the first weight gives ", call.first.format.out,
         " features, but the second takes ", call.second.format.in);
  }
  Scratch scratch(call.first.device);
  const MutableMatrixView hidden = scratch.activations(call.hidden_dtype, call.x.rows, call.first.format.out);
  check.output("the hidden layer", hidden, hidden.rows, hidden.cols);
  return {checked_problem({call.x, call.first, hidden, {call.first_bias, call.activation}}, threads, dense),
          checked_problem({hidden, call.second, call.y, {call.second_bias}}, threads, dense), scratch};
}

PlannedMlp::Layers PlannedMlp::placed(bool group_scales, std::byte* workspace) const {
  Layers layers{plain_.first, plain_.second, Scratch(plain_.first.device(), workspace)};
  auto& [first, second, hidden] = layers;
  first.output.y = hidden.activations(group_scales ? DType::int8 : second.x.dtype, first.tokens(), first.out());
  second.x = first.output.y;
  if (group_scales) {
    first.group_scales.y = hidden.scales(first.tokens(), ceil_div<std::int64_t>(first.out(), kScaleGroup));
    second.group_scales.x = first.group_scales.y;
  }
  return layers;
}

bool PlannedMlp::prefers_group_scales() const {
  const auto& [first, second, hidden] = plain_;
  if (!takes_group_scales(first) || !takes_group_scales(second) || hidden.bytes() == 0) return false;
  if (const Kernel* forced = forced_kernel(kernel_table())) return forced->takes_group_scales;
  const Layers grouped = placed(true);
  return best_us(grouped.first) + best_us(grouped.second) <
         best_us(first) + quantize_us(second.x, second.threads) + best_us(second);
}

std::size_t PlannedMlp::workspace_bytes() const {
  return planned_.hidden.bytes() + std::max(first_.plan().workspace_bytes, second_.plan().workspace_bytes);
}

void PlannedMlp::check_memory(const Context& context) const {
  const Problem& first = plain_.first;
  const Problem& second = plain_.second;
  const Check check(kMlp, "the first weight", first.device());
  check.workspace(context, workspace_bytes());
  const Extent workspace(context.workspace.data(), workspace_bytes());
  const Extent y(MatrixView(second.output.y));
  for (const auto& [name, written] : {std::pair{"the output", y}, std::pair{"the workspace", workspace}}) {
    check.apart(name, written, "x", first.x);
    check.apart(name, written, "the first weight", first.weight);
    check.apart(name, written, "the first bias", first.output.bias);
    check.apart(name, written, "the second weight", second.weight);
    check.apart(name, written, "the second bias", second.output.bias);
  }
  check.apart("the workspace", workspace, "the output", y);
}

void PlannedMlp::run(const Context& context) const {
  check_memory(context);
  const Layers layers = placed(uses_group_scales_, context.workspace.data());
  const Context rest = layers.hidden.rest(context);
  first_.launch(layers.first, rest);
  second_.launch(layers.second, rest);
}

}  // namespace nullskip
