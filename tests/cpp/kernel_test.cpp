// Every CPU kernel for 2:4 in floats against the reference, and what only the CPU's kernels for blocks have to show.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "cpu_kernels.h"
#include "support.h"

namespace nullskip::test {
namespace {

constexpr const char* kReference = "semi.cpu.reference";
constexpr Strides kStrides[] = {Strides::contiguous, Strides::padded, Strides::transposed, Strides::spread};

struct Case {
  std::int64_t tokens = 19;
  std::int64_t out = 43;
  std::int64_t in = 37;
  DType weight_type = DType::float32;
  DType x_type = weight_type;
  DType y_type = DType::float32;
  Strides x_strides = Strides::contiguous;
  Strides y_strides = Strides::contiguous;  // the bias and the residual have y's type and strides
};

std::vector<std::string> cpu_kernels() {
  std::vector<std::string> names;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.device != DeviceKind::cpu || kernel.pattern != Pattern::semi) continue;
    const std::string name = kernel.name;
    if (name != kReference && !name.ends_with(".int8")) names.push_back(name);
  }
  return names;
}

double exact_activation(Activation activation, double v) {
  switch (activation) {
    case Activation::relu: return std::max(v, 0.0);
    case Activation::gelu: return v * std::erfc(-v / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return v / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
    case Activation::silu: return v / (1 + std::exp(-v));
    default: return v;
  }
}

class CpuKernel : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const Weight weight(row_of({1}).view(), Pattern::semi);
    for (const Candidate& row : explain({Matrix(0, 1).view(), weight.view(), Matrix(0, 1).view()})) {
      if (row.kernel == GetParam() && row.refusal != nullptr) GTEST_SKIP() << row.refusal;
    }
  }

  static void run(const Linear& call, const Threads& threads = {}, const char* kernel = GetParam().c_str()) {
    const ForcedKernel forced(kernel);
    ASSERT_STREQ(plan(call).kernel, kernel);
    run_linear(call, threads);
  }

  // On small integers every order of summing gives the same bytes. The comparison covers the gaps in y.
  static void expect_exact(const Case& c) {
    const Weight weight(Matrix(c.out, c.in, c.weight_type).integers(1).pruned().view(), Pattern::semi);
    const Matrix x = Matrix(c.tokens, c.in, c.x_type, c.x_strides).integers(2);
    const Matrix bias = Matrix(1, c.out, c.y_type, c.y_strides).integers(3);
    const Matrix residual = Matrix(c.tokens, c.out, c.y_type, c.y_strides).integers(4);
    const Epilogue epilogue{.bias = bias.view(), .residual = residual.view()};
    const Matrix y(c.tokens, c.out, c.y_type, c.y_strides);
    const Matrix expected(c.tokens, c.out, c.y_type, c.y_strides);
    run({x.view(), weight.view(), y.view(), epilogue});
    run({x.view(), weight.view(), expected.view(), epilogue}, {}, kReference);
    EXPECT_TRUE(y.bytes() == expected.bytes()) << c.out << " x " << c.in << " x " << c.tokens << ", weight "
                                               << c.weight_type << ", x " << c.x_type << ", y " << c.y_type;
  }

  // The epilogue alone, applied to a bias.
  static Matrix finished(const Matrix& bias, Activation activation, DType y_type = DType::float32) {
    const Weight weight(Matrix(bias.view().cols, 0).view(), Pattern::semi);
    Matrix y(1, bias.view().cols, y_type);
    run({Matrix(1, 0).view(), weight.view(), y.view(), {.bias = bias.view(), .activation = activation}});
    return y;
  }
};

std::string identifier(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace(name, '.', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(All, CpuKernel, testing::ValuesIn(cpu_kernels()), identifier);

TEST(Reference, ComputesAKnownProduct) {
  const ForcedKernel forced(kReference);
  const Weight weight(row_of({0, 2, 0, -3, 5}).view(), Pattern::semi);
  const Matrix x = row_of({1, 10, 100, 1000, 10000});
  const Matrix bias = row_of({7});
  const Matrix y = row_of({-50000});
  run_linear({x.view(), weight.view(), y.view(), {bias.view(), Activation::relu, y.view()}});
  EXPECT_EQ(y.at(0, 0), 20 - 3000 + 50000 + 7 - 50000);
}

TEST_P(CpuKernel, IsExactForEveryTokenCountAndWeightType) {
  for (const DType dtype : kFloatTypes) {
    for (int tokens = 0; tokens <= 66; ++tokens) expect_exact({.tokens = tokens, .weight_type = dtype});
    for (const int tokens : {127, 128, 129, 1000}) expect_exact({.tokens = tokens, .weight_type = dtype});
  }
}

TEST_P(CpuKernel, IsExactAroundEveryBlockSize) {
  for (const int edge : {1, 4, 8, 16, 32, 96, 128, 192, 256, 512, 4096}) {
    for (const int size : {edge - 1, edge, edge + 1}) {
      for (const int tokens : {1, 9}) {
        expect_exact({.tokens = tokens, .out = size, .weight_type = kFloatTypes[size % 3]});
        expect_exact({.tokens = tokens, .in = size, .weight_type = kFloatTypes[size % 3]});
      }
    }
  }
}

TEST_P(CpuKernel, TakesAnyMixOfTypesAndStrides) {
  for (int types = 0; types < 27; ++types) {
    for (int strides = 0; strides < 16; ++strides) {
      expect_exact({.weight_type = kFloatTypes[types % 3],
                    .x_type = kFloatTypes[types / 3 % 3],
                    .y_type = kFloatTypes[types / 9],
                    .x_strides = kStrides[strides % 4],
                    .y_strides = kStrides[strides / 4]});
    }
  }
}

TEST_P(CpuKernel, IsCloseOnRandomDataAndTheSameOnAnyThreads) {
  const Weight weight(Matrix(530, 301).normal(1).pruned().view(), Pattern::semi);
  const Matrix x = Matrix(70, 301).normal(2);
  const auto result = [&](const Threads& threads, const char* kernel) {
    const Matrix y = Matrix(70, 530).normal(3);
    run({x.view(), weight.view(), y.view(), {.activation = Activation::gelu, .residual = y.view()}}, threads, kernel);
    return y.values();
  };
  const std::vector<float> expected = result({}, kReference);
  const std::vector<float> alone = result({.count = 1}, GetParam().c_str());
  for (std::size_t i = 0; i < alone.size(); ++i) ASSERT_NEAR(alone[i], expected[i], 1e-4) << i;

  int calls = 0;
  for (const int count : {2, 3, 7, 64}) EXPECT_EQ(result(fresh_threads(count, &calls), GetParam().c_str()), alone);
  EXPECT_EQ(calls, 4);
  EXPECT_EQ(result({}, GetParam().c_str()), alone);
}

TEST_P(CpuKernel, KeepsASmallLayerOnOneThread) {
  const Weight weight(Matrix(64, 64).integers(1).pruned().view(), Pattern::semi);
  int calls = 0;
  run({Matrix(1, 64).integers(2).view(), weight.view(), Matrix(1, 64).view()}, fresh_threads(16, &calls));
  EXPECT_EQ(calls, 0);
}

TEST_P(CpuKernel, KeepsANanInItsToken) {
  const Weight weight(Matrix(20, 101).integers(1).pruned().view(), Pattern::semi);
  const Matrix x = Matrix(70, 101).integers(2);
  for (int i = 0; i < 35 * 101; ++i) x.set(i / 101 * 2, i % 101, i % 2 == 0 ? NAN : INFINITY);
  for (const Activation activation : kActivations) {
    const Matrix y(70, 20);
    run({x.view(), weight.view(), y.view(), {.activation = activation}});
    for (int i = 0; i < 70 * 20; ++i) ASSERT_EQ(std::isfinite(y.at(i / 20, i % 20)), i / 20 % 2 == 1) << i;
  }
}

// Rounding an exponential's argument moves the result by that argument times epsilon, which shows in the far tails.
TEST_P(CpuKernel, ActivationsAreAccurateToRounding) {
  std::vector<float> inputs = {1e-30F, -1e-30F, 100, -100, 1e10F, -1e10F, 3e38F, -3e38F};
  for (int i = -20000; i <= 20000; ++i) inputs.push_back(static_cast<float>(i) / 1001);
  for (const Activation activation : kActivations) {
    const std::vector<float> y = finished(row_of(inputs), activation).values();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const double exact = exact_activation(activation, inputs[i]);
      const double argument = exact == 0 ? 0 : -std::log(exact / inputs[i]);
      const double tolerance = (3 + 3 * argument) * std::numeric_limits<float>::epsilon() * std::abs(exact) + 1e-36;
      ASSERT_NEAR(y[i], exact, tolerance) << "activation " << static_cast<int>(activation) << " of " << inputs[i];
    }
    EXPECT_EQ(finished(row_of({INFINITY}), activation).at(0, 0), INFINITY);
  }
}

TEST_P(CpuKernel, RoundsItsOutputLikeTheScalarConversions) {
  std::vector<float> inputs;
  for (std::uint32_t high = 0; high < 0x10000; ++high) {
    for (const std::uint32_t low : {0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0xFFFF}) {
      inputs.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const std::vector<float> y = finished(row_of(inputs), Activation::none, dtype).values();
    const Matrix rounded(1, 1, dtype);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      rounded.set(0, 0, inputs[i]);
      ASSERT_TRUE(std::isnan(inputs[i]) ? std::isnan(y[i]) : y[i] == rounded.at(0, 0)) << dtype << " " << inputs[i];
    }
  }
}

TEST(CpuBlocks, AreCloseOnRandomDataAndTheSameOnAnyThreads) {
  const Matrix x = Matrix(80, 600).normal(2);
  for (const BlockShape block : {BlockShape{32, 32}, {100, 7}}) {
    const Weight weight = random_blocks(530, 600, DType::bfloat16, {}, block);
    const auto result = [&](const Threads& threads, const char* kernel) {
      const ForcedKernel forced(kernel);
      const Matrix y = Matrix(80, 530).normal(3);
      run_linear({x.view(), weight.view(), y.view(), {.activation = Activation::gelu, .residual = y.view()}}, threads);
      return y.values();
    };
    const std::vector<const char*> kernels = kernels_for({x.view(), weight.view(), Matrix(80, 530).view()});
    const std::vector<float> expected = result({}, kernels[0]);
    for (const char* kernel : std::span(kernels).subspan(1)) {
      const std::vector<float> alone = result({.count = 1}, kernel);
      for (std::size_t i = 0; i < alone.size(); ++i) ASSERT_NEAR(alone[i], expected[i], 2e-4) << kernel << " " << i;
      int calls = 0;
      for (const int count : {2, 3, 64}) EXPECT_EQ(result(fresh_threads(count, &calls), kernel), alone) << kernel;
      EXPECT_EQ(calls, 3);
    }
  }
}

}  // namespace
}  // namespace nullskip::test
