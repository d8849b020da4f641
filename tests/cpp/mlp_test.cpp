#include "api/mlp.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "api/kernel_table.h"
#include "support.h"

namespace nullskip::test {
namespace {

struct Shape {
  std::int64_t tokens = 70;
  std::int64_t in = 96;
  std::int64_t hidden = 200;
  std::int64_t out = 80;
};

// Two layers of random blocks, with their operands on a device.
struct Layers {
  Device device = {};
  Shape shape = {};
  std::optional<DType> first_activations = DType::int8;
  std::optional<DType> second_activations = DType::int8;

  Matrix host_x = Matrix(shape.tokens, shape.in, DType::bfloat16).normal(1);
  Mirror x{device, host_x};
  Weight first{random_blocks(shape.hidden, shape.in, DType::int8, first_activations).view(), device};
  Weight second{random_blocks(shape.out, shape.hidden, DType::int8, second_activations).view(), device};
  Mirror first_bias{device, Matrix(1, shape.hidden, DType::bfloat16).normal(2)};
  Mirror second_bias{device, Matrix(1, shape.out, DType::bfloat16).normal(3)};
  Mirror y{device, Matrix(shape.tokens, shape.out, DType::bfloat16)};

  [[nodiscard]] Mlp call() const {
    return {x.view(),        first.view(),  first_bias.view(),  Activation::gelu,
            DType::bfloat16, second.view(), second_bias.view(), y.view()};
  }

  // What `run` writes to y, given a workspace of `bytes`.
  std::vector<float> result(std::size_t bytes, const std::function<void(const Context&)>& run) const {
    const Matrix host(shape.tokens, shape.out, DType::bfloat16);
    const Guarded workspace(device, bytes, 16);
    y.write(host.bytes());
    run({.workspace = workspace.span()});
    y.read_into(host);
    EXPECT_TRUE(workspace.intact() && y.intact());
    return host.values();
  }

  [[nodiscard]] std::vector<float> as_one() const {
    const PlannedMlp planned(call(), {});
    return result(planned.workspace_bytes(), [&](const Context& context) { planned.run(context); });
  }

  [[nodiscard]] std::vector<float> as_two() const {
    const Mirror hidden(device, Matrix(shape.tokens, shape.hidden, DType::bfloat16, Strides::aligned));
    const Linear up{x.view(), first.view(), hidden.view(), {first_bias.view(), Activation::gelu}};
    const Linear down{hidden.view(), second.view(), y.view(), {second_bias.view()}};
    return result(std::max(plan(up).workspace_bytes, plan(down).workspace_bytes), [&](const Context& context) {
      linear(up, context);
      linear(down, context);
    });
  }
};

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) error += std::pow(actual[i] - expected[i], 2);
  return std::sqrt(error / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0));
}

class TwoLayers : public testing::TestWithParam<Device> {};

INSTANTIATE_TEST_SUITE_P(All, TwoLayers, testing::ValuesIn(devices()), device_name);

TEST_P(TwoLayers, AreTwoCallsUnlessBothWantInt8Activations) {
  for (const auto& [first, second] : {std::pair<std::optional<DType>, std::optional<DType>>{},
                                      {DType::int8, std::nullopt},
                                      {std::nullopt, DType::int8}}) {
    const Layers layers{GetParam(), {}, first, second};
    EXPECT_FALSE(PlannedMlp(layers.call(), {}).uses_group_scales());
    EXPECT_EQ(layers.as_one(), layers.as_two());
  }
}

TEST_P(TwoLayers, AreAsAccurateOnEveryKernelAsTwoCalls) {
  const std::vector<float> unquantized = Layers{{}, {}, std::nullopt, std::nullopt}.as_two();
  const Layers layers{GetParam()};
  const double tolerance = 1.2 * relative_error(Layers{}.as_two(), unquantized);
  ASSERT_LT(tolerance, 0.03);
  EXPECT_LT(relative_error(layers.as_one(), unquantized), tolerance);
  for (const Kernel* kernel : kernel_table()) {
    const ForcedKernel forced(kernel->name);
    if (refuses(Status::invalid_value, "cannot run this call", [&] { PlannedMlp(layers.call(), {}); })) continue;
    EXPECT_EQ(PlannedMlp(layers.call(), {}).uses_group_scales(), kernel->takes_group_scales) << kernel->name;
    EXPECT_LT(relative_error(layers.as_one(), unquantized), tolerance) << kernel->name;
  }
}

TEST_P(TwoLayers, TakeSizesOfZero) {
  for (const Shape shape : {Shape{.tokens = 0}, {.hidden = 0}, {.out = 0}}) {
    const Layers layers{GetParam(), shape};
    EXPECT_EQ(layers.as_one(), layers.as_two());
  }
  const Layers layers{GetParam(), {.in = 0}};
  EXPECT_LT(relative_error(layers.as_one(), layers.as_two()), 0.03);
}

TEST_P(TwoLayers, KeepANanInItsToken) {
  const Layers layers{GetParam()};
  layers.host_x.set(3, 5, NAN);
  layers.x.write(layers.host_x.bytes());
  const std::vector<float> y = layers.as_one();
  std::vector<bool> finite(layers.shape.tokens, true);
  for (std::size_t i = 0; i < y.size(); ++i) {
    if (!std::isfinite(y[i])) finite[i / layers.shape.out] = false;
  }
  EXPECT_FALSE(finite[3]);
  EXPECT_EQ(std::ranges::count(finite, false), 1);
}

TEST(TwoLayersOnCpu, HoldOneByteForEachHiddenValue) {
  const Layers layers{{}, {.tokens = 2000, .in = 128, .hidden = 512, .out = 128}};
  const PlannedMlp planned(layers.call(), {.count = 1});
  EXPECT_TRUE(planned.uses_group_scales());
  constexpr std::size_t kTokenBytes = 512 + 8 * 4 + 128 + 4;  // the codes and scales of the hidden layer, and of x
  EXPECT_LT(planned.workspace_bytes(), 2000 * kTokenBytes + (256 << 10));
}

TEST(TwoLayersOnCpu, RefuseBadOperands) {
  const Layers layers;
  const Buffer memory({}, 1 << 20);
  const auto refused = [&](std::string_view words, const std::function<void(Mlp&, Context&)>& change,
                           Status status = Status::invalid_value) {
    Mlp call = layers.call();
    Context context{.workspace = memory.span(), .threads = {.count = 1}};
    change(call, context);
    return refuses(status, words, [&] { PlannedMlp(call, context.threads).run(context); });
  };
  const auto writable = [](const void* data) { return const_cast<void*>(data); };
  EXPECT_TRUE(refused("x has 95 features", [](Mlp& c, auto&) { c.x.cols = 95; }));
  EXPECT_TRUE(refused("gives 200 features, but the second takes 96", [](Mlp& c, auto&) { c.second = c.first; }));
  EXPECT_TRUE(refused("the second weight is on cuda:0", [](Mlp& c, auto&) { c.second.device = {DeviceKind::cuda}; }));
  EXPECT_TRUE(refused("the bias has shape [1, 80]", [](Mlp& c, auto&) { c.first_bias = c.second_bias; }));
  EXPECT_TRUE(refused("the output has shape [69, 80]", [](Mlp& c, auto&) { c.y.rows = 69; }));
  EXPECT_TRUE(refused("the output overlaps x", [&](Mlp& c, auto&) { c.y.data = writable(c.x.data); }));
  EXPECT_TRUE(refused("overlaps the first bias", [](Mlp& c, auto&) { c.first_bias->data = c.y.data; }));
  EXPECT_TRUE(refused("overlaps the second bias", [](Mlp& c, auto&) { c.second_bias->data = c.y.data; }));
  EXPECT_TRUE(refused("workspace overlaps the output", [](Mlp& c, Context& x) { c.y.data = x.workspace.data(); }));
  EXPECT_TRUE(refused("but this call needs", [](Mlp&, Context& x) { x.workspace = x.workspace.first(20000); }));
  const auto int8_hidden = [](Mlp& c, auto&) { c.hidden_dtype = DType::int8; };
  EXPECT_TRUE(refused("the hidden layer is int8", int8_hidden, Status::invalid_type));
}

}  // namespace
}  // namespace nullskip::test
