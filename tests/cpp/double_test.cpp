// Double products of every pair of patterns. The intermediates are small integers, which every type holds exactly.
#include "api/double.h"

#include <algorithm>
#include <cmath>

#include "products.h"

namespace nullskip::test {
namespace {

struct Shape {
  std::int64_t tokens = 19;
  std::int64_t in = 64;
  std::int64_t inner = 80;
  std::int64_t out = 48;
};

// y starts out as the residual.
struct Operands {
  Device device = {};
  Shape shape = {};
  Pattern first = Pattern::unstructured;
  Pattern second = Pattern::unstructured;
  DType dtype = DType::float16;

  Factor b{first, Matrix(shape.inner, shape.in, dtype).integers(1), device, dtype};
  Factor a{second, Matrix(shape.out, shape.inner, dtype).integers(2), device, dtype};
  Matrix host_x = Matrix(shape.tokens, shape.in, dtype).integers(3);
  Matrix host_bias = Matrix(1, shape.out, dtype).integers(4);
  Matrix residual = Matrix(shape.tokens, shape.out, dtype).integers(5);
  Mirror x{device, host_x};
  Mirror bias{device, host_bias};
  Mirror y{device, residual};

  [[nodiscard]] DoubleLinear call() const {
    return {x.view(),        b.weight.view(),
            a.weight.view(), find_shift(b.dense.view()),
            y.view(),        {bias.view(), Activation::relu, y.view()}};
  }

  [[nodiscard]] testing::AssertionResult is_exact(const std::function<void(const DoubleLinear&)>& run) const {
    y.write(residual.bytes());
    run(call());
    const bool exact =
        values_of(y) == finished(dense_product(dense_product(host_x, b.dense), a.dense), host_bias, residual);
    return testing::AssertionResult(exact)
           << "patterns " << static_cast<int>(first) << " and " << static_cast<int>(second) << ", " << dtype << ", "
           << shape.tokens << " tokens";
  }
};

void run(const DoubleLinear& call) {
  with_workspace(call.x.device, plan(call).workspace_bytes, [&](const Context& context) { linear(call, context); });
}

// Whatever the device would choose.
void run_through_float16(const DoubleLinear& call) {
  Together together;
  together.add(checked_factors(call, DType::float16, {}));
  with_workspace(call.x.device, together.workspace_bytes(), [&](const Context& context) { together.run(context); });
}

// From 1 to 3, times `unit`.
Matrix positive(std::int64_t rows, std::int64_t cols, float unit) {
  std::mt19937 random(rows + cols);
  return Matrix(rows, cols, DType::float16).filled([&] { return unit * static_cast<float>(random() % 3 + 1); });
}

class Doubles : public testing::TestWithParam<Device> {};

INSTANTIATE_TEST_SUITE_P(All, Doubles, testing::ValuesIn(devices()), device_name);

TEST_P(Doubles, AreExactForEveryPairOfPatterns) {
  for (const Pattern first : kPatterns) {
    for (const Pattern second : kPatterns) {
      for (const int tokens : {1, 5, 130}) {
        for (const DType dtype : kFloatTypes) {
          EXPECT_TRUE((Operands{GetParam(), {.tokens = tokens}, first, second, dtype}.is_exact(run)));
        }
        EXPECT_TRUE((Operands{GetParam(), {.tokens = tokens}, first, second}.is_exact(run_through_float16)));
      }
    }
  }
}

TEST_P(Doubles, AreExactOnEveryUnstructuredKernel) {
  int runs = 0;
  for (const int tokens : {1, 9}) {
    const Operands operands{GetParam(), {.tokens = tokens}};
    for (const Kernel* kernel : unstructured_kernels(GetParam())) {
      const ForcedKernel forced(kernel->name);
      if (refuses(Status::invalid_value, "cannot run this call", [&] { plan(operands.call()); })) continue;
      EXPECT_STREQ(plan(operands.call()).first_kernel, kernel->name);
      EXPECT_STREQ(plan(operands.call()).second_kernel, kernel->name);
      EXPECT_TRUE(operands.is_exact(run)) << kernel->name;
      ++runs;
    }
  }
  EXPECT_GE(runs, 4);
}

TEST_P(Doubles, TakeSizesOfZero) {
  for (const Pattern pattern : kPatterns) {
    for (const Shape shape : {Shape{.tokens = 0}, {.in = 0}, {.inner = 0}, {.tokens = 1, .inner = 0}, {.out = 0}}) {
      const Operands operands{GetParam(), shape, pattern, pattern};
      EXPECT_TRUE(operands.is_exact(run));
      EXPECT_TRUE(operands.is_exact(run_through_float16));
    }
  }
}

void expect_no_overflow(const Factor& b, const Factor& a, std::int64_t tokens) {
  const Device device = b.weight.view().device;
  const Matrix host_x = positive(tokens, b.dense.view().cols, 128);
  const std::vector<float> right = dense_product(dense_product(host_x, b.dense), a.dense).values();
  const Mirror x(device, host_x);
  const Mirror y(device, Matrix(tokens, a.dense.view().rows, DType::float16));
  const auto is_right = [&](void (*multiply)(const DoubleLinear&), std::int32_t shift) {
    multiply({x.view(), b.weight.view(), a.weight.view(), shift, y.view()});
    return std::ranges::equal(values_of(y), right,
                              [](float got, float wanted) { return std::abs(got - wanted) <= 0.02F * wanted; });
  };
  EXPECT_TRUE(is_right(run, find_shift(b.dense.view())));
  EXPECT_TRUE(is_right(run_through_float16, find_shift(b.dense.view())));
  EXPECT_FALSE(is_right(run_through_float16, 0));
}

TEST_P(Doubles, DoNotOverflowWhereTheDenseProductWouldNot) {
  constexpr std::pair<Pattern, DType> kKinds[] = {{Pattern::semi, DType::float16},
                                                  {Pattern::block, DType::float16},
                                                  {Pattern::block, DType::int8},
                                                  {Pattern::unstructured, DType::float16},
                                                  {Pattern::unstructured, DType::int8}};
  for (const auto& [first, first_type] : kKinds) {
    const Factor b(first, positive(80, 64, 32), GetParam(), first_type);
    for (const auto& [second, second_type] : kKinds) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(first) << " in " << first_type << ", "
                                      << static_cast<int>(second) << " in " << second_type);
      const Factor a(second, positive(48, 80, 0x1p-13F), GetParam(), second_type);
      for (const int tokens : {1, 70}) expect_no_overflow(b, a, tokens);
    }
  }
}

TEST(FindShift, BoundsEachRowsAbsoluteSum) {
  EXPECT_EQ(find_shift(Matrix(0, 0).view()), 0);
  EXPECT_EQ(find_shift(row_of({0.5F, -0.5F}).view()), 0);
  EXPECT_EQ(find_shift(row_of({3, -5}).view()), 3);
  EXPECT_EQ(find_shift(row_of({3, -5.5F}).view()), 4);
  EXPECT_EQ(find_shift(row_of({3, NAN, INFINITY}).view()), 2);
  EXPECT_EQ(find_shift(transposed(row_of({1, 7, 2}).view())), 3);
}

TEST(DoublesOnCpu, RefuseBadOperands) {
  const Operands operands;
  const Buffer memory({}, 1 << 20);
  const auto refused = [&](std::string_view words, const std::function<void(DoubleLinear&, Context&)>& change,
                           Status status = Status::invalid_value) {
    DoubleLinear call = operands.call();
    Context context{.workspace = memory.span(), .threads = {.count = 1}};
    change(call, context);
    return refuses(status, words, [&] { linear(call, context); });
  };
  using Call = DoubleLinear;
  const auto y_at = [](const void* data) { return [data](Call& c, auto&) { c.y.data = const_cast<void*>(data); }; };
  EXPECT_TRUE(refused("x has 63 features, but a weight of shape [48, 64]", [](Call& c, auto&) { c.x.cols = 63; }));
  EXPECT_TRUE(refused("gives 80 features, but the second takes 64", [](Call& c, auto&) { c.second = c.first; }));
  EXPECT_TRUE(refused("the second factor is on cuda:0", [](Call& c, auto&) { c.second.device = {DeviceKind::cuda}; }));
  EXPECT_TRUE(refused("the shift is -1", [](Call& c, auto&) { c.shift = -1; }));
  EXPECT_TRUE(refused("the output has shape [18, 48]", [](Call& c, auto&) { c.y.rows = 18; }));
  EXPECT_TRUE(refused(
      "x is int8", [](Call& c, auto&) { c.x.dtype = DType::int8; }, Status::invalid_type));
  EXPECT_TRUE(refused(
      "the output is int8", [](Call& c, auto&) { c.y.dtype = DType::int8; }, Status::invalid_type));
  EXPECT_TRUE(refused("the output overlaps x", y_at(operands.x.view().data)));
  EXPECT_TRUE(refused("the output overlaps the weight", y_at(operands.b.weight.view().data)));
  EXPECT_TRUE(refused("the output overlaps the weight", y_at(operands.a.weight.view().data)));
  EXPECT_TRUE(refused("the output overlaps the bias", [](Call& c, auto&) { c.epilogue.bias->data = c.y.data; }));
  EXPECT_TRUE(refused("the output overlaps the residual", y_at(operands.y.span().data() + 2)));
  EXPECT_TRUE(refused("the workspace overlaps the output", y_at(memory.span().data())));
  EXPECT_TRUE(refused("the workspace overlaps x", [](Call& c, Context& x) { c.x.data = x.workspace.data(); }));
  EXPECT_TRUE(refused("but this call needs", [](Call&, Context& x) { x.workspace = x.workspace.first(1000); }));
}

}  // namespace
}  // namespace nullskip::test
