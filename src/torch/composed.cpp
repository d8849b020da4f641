// The ops that run several weights: the two factors of a double, and layers that share an input.
//
// A double's shift travels as a tail whose storage has kShiftBytes * (shift + 1) bytes. So it is known on the host, yet
// torch.compile cannot specialize on it.
#include <algorithm>
#include <limits>
#include <tuple>

#include "api/double.h"
#include "api/linear.h"
#include "api/runner.h"
#include "torch/context.h"
#include "torch/dense.h"
#include "torch/op.h"
#include "torch/operands.h"
#include "torch/terms.h"

namespace nullskip::torch {
namespace {

constexpr std::int64_t kShiftBytes = 16;
constexpr std::int64_t kNoSecond = -1;

std::int32_t shift_of(const Tensor& tail) {
  const bool is_tail = tail.byte_count({kLinear, "the shift"}) == kTailBytes;
  const std::int64_t bytes = std::ssize(tail.storage());
  if (!is_tail || bytes % kShiftBytes != 0) {
    fail(Status::invalid_value, kLinear,
         "the weight's inner tensor was copied without the rest of its storage; copy the SparseWeight itself");
  }
  return static_cast<std::int32_t>(
      std::min<std::int64_t>(bytes / kShiftBytes - 1, std::numeric_limits<std::int32_t>::max()));
}

// A weight with its bias and activation, as the ops get them. Only a double has a second factor and a shift.
struct Layer {
  Tensor& first;
  std::int64_t first_tag;
  std::int64_t first_out;
  Tensor& second;
  std::int64_t second_tag;
  std::int64_t second_out;
  Tensor& shift;
  Tensor& bias;
  std::int64_t activation;

  [[nodiscard]] bool is_double() const { return second_tag != kNoSecond; }
  [[nodiscard]] std::int64_t out() const { return is_double() ? second_out : first_out; }

  // Both lack y.
  [[nodiscard]] Linear as_plain(const MatrixView& x, std::int64_t in) const {
    Linear call{x, input_weight({kLinear, "the weight"}, first, format_of(first_tag, first_out, in))};
    check_factors(x, call.weight);
    call.epilogue = {bias_term(bias, first_out, call.weight), static_cast<Activation>(activation)};
    return call;
  }

  [[nodiscard]] DoubleLinear as_double(const MatrixView& x, std::int64_t in) const {
    DoubleLinear call{x, input_weight({kLinear, "the weight"}, first, format_of(first_tag, first_out, in)),
                      input_weight({kLinear, "the weight"}, second, format_of(second_tag, second_out, first_out)),
                      shift_of(shift)};
    check_factors(call);
    call.epilogue = {bias_term(bias, second_out, call.first), static_cast<Activation>(activation)};
    return call;
  }
};

// The products of one op.
class Products {
 public:
  explicit Products(Device device) : device_(device), context_(context_for(device)) {}

  void add(const Linear& call) { together_.add(checked_problem(call, context_.threads, dense_product(device_))); }
  void add(const DoubleLinear& call) {
    together_.add(checked_factors(call, intermediate_type(call), context_.threads, dense_product(device_)));
  }

  // Gives the call a new y.
  template <class Call>
  Tensor add_result(Call call, Shape shape, DType dtype) {
    Tensor y = Tensor::empty(shape, dtype, device_);
    call.y = {y.data(), dtype, call.x.rows, shape.back(), device_};
    add(call);
    return y;
  }

  Tensor add_result(const Layer& layer, const Tensor& x, const MatrixView& rows, std::int64_t in, DType dtype) {
    if (layer.is_double()) return add_result(layer.as_double(rows, in), output_shape(x, layer.out()), dtype);
    return add_result(layer.as_plain(rows, in), output_shape(x, layer.out()), dtype);
  }

  [[nodiscard]] const Context& context() const { return context_; }

  void run() {
    const Workspace workspace(context_, together_.workspace_bytes(), device_);
    together_.run(context_);
  }

 private:
  Device device_;
  Context context_;
  Together together_;
};

class DoubleOp {
 public:
  DoubleOp(Tensor& x, std::int64_t in, const Layer& layer, Tensor& residual)
      : call_(layer.as_double(input_rows({kLinear, "x"}, x), in)),
        shape_(output_shape(x, layer.second_out)),
        products_(call_.x.device) {
    call_.epilogue.residual = term("the residual", residual, shape_, call_.first);
  }

  Tensor result(std::int64_t dtype) {
    Tensor y = products_.add_result(call_, shape_, static_cast<DType>(dtype));
    products_.run();
    return y;
  }

  void write(const Tensor& y) {
    write_output(y, shape_, [this](const MutableMatrixView& rows) {
      call_.y = rows;
      products_.add(call_);
      products_.run();
    });
  }

 private:
  DoubleLinear call_;
  std::vector<std::int64_t> shape_;
  Products products_;
};

Tensor double_linear_op(Tensor& x, Tensor& first, std::int64_t first_tag, std::int64_t inner, std::int64_t in,
                        Tensor& second, std::int64_t second_tag, std::int64_t out, Tensor& shift, Tensor& bias,
                        Tensor& residual, std::int64_t activation, std::int64_t out_dtype) {
  const Layer layer{first, first_tag, inner, second, second_tag, out, shift, bias, activation};
  return DoubleOp(x, in, layer, residual).result(out_dtype);
}

void double_linear_out_op(Tensor& x, Tensor& first, std::int64_t first_tag, std::int64_t inner, std::int64_t in,
                          Tensor& second, std::int64_t second_tag, std::int64_t out, Tensor& shift, Tensor& bias,
                          Tensor& residual, std::int64_t activation, Tensor& y) {
  const Layer layer{first, first_tag, inner, second, second_tag, out, shift, bias, activation};
  DoubleOp(x, in, layer, residual).write(y);
}

// Each pack is a Layer's fields. A layer beyond `count` is ignored, and its result is empty.
template <class... Fields>
std::tuple<Tensor, Tensor, Tensor> linear_together_op(Tensor& x, std::int64_t in, std::int64_t count, Fields... a,
                                                      Fields... b, Fields... c, std::int64_t out_dtype) {
  if (count != 2 && count != 3)
    fail(Status::invalid_value, "linear_together", "count is ", count, ", but must be 2 or 3");
  const MatrixView rows = input_rows({kLinear, "x"}, x);
  const auto dtype = static_cast<DType>(out_dtype);
  Products products(rows.device);
  const auto add = [&](const Layer& layer) { return products.add_result(layer, x, rows, in, dtype); };
  constexpr std::int64_t kEmpty[] = {0};
  std::tuple results{add({a...}), add({b...}), count == 3 ? add({c...}) : Tensor::empty(kEmpty, dtype, rows.device)};
  products.run();
  return results;
}

// The product of two layers' results.
template <class... Fields>
Tensor gated_linear_op(Tensor& x, std::int64_t in, Fields... a, Fields... b, std::int64_t out_dtype) {
  constexpr const char* kGated = "gated_linear";
  const Layer first{a...};
  const Layer second{b...};
  const auto dtype = static_cast<DType>(out_dtype);
  if (first.out() != second.out()) {
    fail(Status::invalid_value, kGated, "the layers give ", first.out(), " and ", second.out(),
         " features, but must give equally many");
  }
  if (!is_float(dtype)) fail(Status::invalid_type, kGated, "the result must be a float of 16 or 32 bits");
  const MatrixView rows = input_rows({kLinear, "x"}, x);
  Products products(rows.device);
  Tensor y = products.add_result(first, x, rows, in, dtype);
  const Tensor gates = products.add_result(second, x, rows, in, dtype);
  products.run();
  if (const std::int64_t count = rows.rows * first.out(); count > 0) {
    Runner(rows.device, products.context()).launch(Gate{y.data(), gates.data(), dtype, count, rows.device});
  }
  return y;
}

template <class... Fields>
struct OfLayers {
  static constexpr auto* kTogether = &linear_together_op<Fields...>;
  static constexpr auto* kGated = &gated_linear_op<Fields...>;
};

using LayerOps =
    OfLayers<Tensor&, std::int64_t, std::int64_t, Tensor&, std::int64_t, std::int64_t, Tensor&, Tensor&, std::int64_t>;

constexpr Op kOps[] = {{"double_linear", boxed<double_linear_op>},
                       {"double_linear_out", boxed<double_linear_out_op>},
                       {"linear_together", boxed<LayerOps::kTogether>},
                       {"gated_linear", boxed<LayerOps::kGated>}};

}  // namespace

std::span<const Op> composed_ops() { return kOps; }

}  // namespace nullskip::torch
