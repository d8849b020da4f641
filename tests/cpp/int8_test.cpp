// The 8-bit path of `linear`: what it computes, and what it refuses. block_kernel_test.cpp has the kernels.
#include <algorithm>
#include <cmath>

#include "core/quantize.h"
#include "cpu_kernels.h"
#include "support.h"

namespace nullskip::test {
namespace {

// A weight that holds these codes, with one scale for all rows.
Packed packed_codes(const Matrix& codes, float scale) {
  const MatrixView view = codes.view();
  const BlockShape block{static_cast<int>(view.rows), std::min(static_cast<int>(view.cols), kMaxBlockSide)};
  const std::int64_t blocks = ceil_div<std::int64_t>(view.cols, block.cols);
  Packed packed({Pattern::block, Layout::cpu, DType::int8, view.rows, view.cols, block, blocks});
  const Buffer workspace({}, pack_workspace_bytes(packed.view().format, {}));
  pack_codes(view, {&scale, DType::float32, 1, view.rows, {}, 0, 0}, packed.view(), {.workspace = workspace.span()});
  return packed;
}

Matrix codes_of(std::int64_t rows, std::int64_t cols, float code) {
  return Matrix(rows, cols, DType::int8).filled([=] { return code; });
}

TEST(Int8, ComputesAKnownProduct) {
  const Packed weight = packed_codes(codes_of(1, 3, -128), 0.5F);
  const Matrix x = codes_of(2, 3, -2);
  const Matrix x_scale = row_of({0.25F, -1});
  const Matrix bias = row_of({4});
  for (const char* kernel : kernels_for({x.view(), weight.view(), Matrix(2, 1).view()})) {
    const ForcedKernel forced(kernel);
    const auto result = [&](DType dtype, std::optional<float> out_scale) {
      const Matrix y(2, 1, dtype);
      run_linear({x.view(),
                  weight.view(),
                  y.view(),
                  {.bias = bias.view(), .x_scale = x_scale.view(), .out_scale = out_scale}});
      return y.values();
    };
    EXPECT_EQ(result(DType::float32, {}), (std::vector<float>{100, -380})) << kernel;
    EXPECT_EQ(result(DType::int8, {}), (std::vector<float>{100, -128})) << kernel;
    EXPECT_EQ(result(DType::int8, 8), (std::vector<float>{12, -48})) << kernel;
    EXPECT_EQ(result(DType::int8, 1e-30F), (std::vector<float>{127, -128})) << kernel;
  }
}

TEST(Int8, SumsTheLongestRowExactly) {
  const Packed weight = packed_codes(codes_of(1, kMaxInt8Inputs, -128), 1);
  const Matrix x = codes_of(1, kMaxInt8Inputs, -128);
  x.set(0, 5, 127);
  const Packed odd = packed_codes(codes_of(1, kMaxInt8Inputs, 127), 1);
  const Matrix odd_x = codes_of(1, kMaxInt8Inputs, 127);
  for (const char* kernel : kernels_for({x.view(), weight.view(), Matrix(1, 1).view()})) {
    const ForcedKernel forced(kernel);
    std::int32_t sum = 0;
    run_linear({x.view(), weight.view(), {&sum, DType::int32, 1, 1}});
    EXPECT_EQ(sum, (kMaxInt8Inputs - 1) * 128 * 128 - 127 * 128) << kernel;
    run_linear({odd_x.view(), odd.view(), {&sum, DType::int32, 1, 1}});
    EXPECT_EQ(sum, kMaxInt8Inputs * 127 * 127) << kernel;
  }
}

class Int8Activations : public testing::TestWithParam<Device> {};

INSTANTIATE_TEST_SUITE_P(All, Int8Activations, testing::ValuesIn(devices()), device_name);

TEST_P(Int8Activations, AreQuantizeAndThenLinear) {
  const Device device = GetParam();
  for (const auto& [tokens, in] : {std::pair{1, 100}, {150, 256}, {3, 0}}) {
    const Weight weight(random_blocks(70, in, DType::int8, DType::int8).view(), device);
    const Matrix host_x = Matrix(tokens, in, DType::bfloat16, Strides::padded).normal(1);
    for (int i = 0; i < in && tokens > 1; ++i) host_x.set(tokens - 1, i, 0);
    const Mirror x(device, host_x);
    const Matrix host_bias = Matrix(1, 70).normal(2);
    const Mirror bias(device, host_bias);
    const auto result = [&](const MatrixView& input, std::optional<MatrixView> x_scale) {
      Matrix host(tokens, 70);
      const Mirror y(device, host);
      const Linear call{input, weight.view(), y.view(), {.bias = bias.view(), .x_scale = x_scale}};
      const Guarded workspace(device, plan(call).workspace_bytes, 16);
      linear(call, {.workspace = workspace.span()});
      y.read_into(host);
      EXPECT_TRUE(workspace.intact());

      std::vector<Candidate> candidates = explain(call);
      std::erase_if(candidates, [](const Candidate& row) { return row.refusal != nullptr; });
      EXPECT_STREQ(std::ranges::min(candidates, {}, &Candidate::estimated_us).kernel, plan(call).kernel);
      return host.values();
    };
    const Mirror codes(device, Matrix(tokens, in, DType::int8, Strides::aligned));
    const Mirror scales(device, Matrix(1, tokens));
    quantize(x.view(), codes.view(), scales.view());
    const std::vector<float> y = result(x.view(), {});
    EXPECT_EQ(y, result(codes.view(), scales.view()));
    EXPECT_EQ(std::vector(y.end() - 70, y.end()) == host_bias.values(), tokens > 1)
        << "a token of zeros gives the bias";
  }
}

Linear& writing(DType dtype, Linear& call) {
  call.y.dtype = dtype;
  return call;
}

class Int8Refusal : public testing::Test {
 protected:
  testing::AssertionResult refused(std::string_view words, const std::function<void(Linear&)>& change,
                                   Status status = Status::invalid_value) {
    Linear call{x_.view(), weight_.view(), y_.view()};
    change(call);
    return refuses(status, words, [&] { run_linear(call); });
  }

  testing::AssertionResult mistyped(std::string_view words, const std::function<void(Linear&)>& change) {
    return refused(words, change, Status::invalid_type);
  }

  Weight weight_ = random_blocks(6, 8, DType::int8, DType::int8);
  Matrix x_ = codes_of(3, 8, 1);
  Matrix floats_ = Matrix(3, 8).integers(1);
  Matrix scales_ = row_of({1, 2, 3});
  Matrix y_{3, 6};
};

TEST_F(Int8Refusal, OfX) {
  const Weight floats = random_blocks(6, 8, DType::float16);
  EXPECT_TRUE(mistyped("an 8-bit x needs a weight of its own type", [&](Linear& c) { c.weight = floats.view(); }));
  EXPECT_TRUE(mistyped("for a weight of int8", [](Linear& c) { c.x.dtype = DType::float8_e4m3fn; }));
  EXPECT_TRUE(mistyped("x is int32, but must be", [](Linear& c) { c.x.dtype = DType::int32; }));
  const Packed wide = packed_codes(codes_of(1, kMaxInt8Inputs + 1, 1), 1);
  EXPECT_TRUE(refused("x has 131072 features, but an int8 x may have 131071", [&](Linear& c) {
    c.weight = wide.view();
    c.x.cols = kMaxInt8Inputs + 1;
  }));
  const Weight no_outputs = random_blocks(0, 8, DType::int8, DType::int8);
  EXPECT_TRUE(refused("larger than the address space", [&](Linear& c) {
    c = {{floats_.view().data, DType::float32, 1LL << 62, 8, {}, 0}, no_outputs.view(), {.rows = 1LL << 62}};
  }));
}

TEST_F(Int8Refusal, OfXScale) {
  const auto scaled = [&](Linear& c) -> MatrixView& { return c.epilogue.x_scale.emplace(scales_.view()); };
  EXPECT_TRUE(refused("x_scale has shape [1, 1], but must be [1, 3]", [&](Linear& c) { scaled(c).cols = 1; }));
  EXPECT_TRUE(
      mistyped("x_scale is float16, but must be float32", [&](Linear& c) { scaled(c).dtype = DType::float16; }));
  EXPECT_TRUE(refused("the output overlaps x_scale", [&](Linear& c) { scaled(c).data = c.y.data; }));
  EXPECT_TRUE(refused("x_scale goes with an 8-bit x, but x is float32", [&](Linear& c) {
    c.x = floats_.view();
    scaled(c);
  }));
}

TEST_F(Int8Refusal, OfRawSums) {
  const auto raw = [](Linear& c) -> Linear& { return writing(DType::int32, c); };
  const MatrixView floats = floats_.view();
  EXPECT_TRUE(mistyped("raw sums of an int8 x, but x is float32", [&](Linear& c) { raw(c).x = floats; }));
  EXPECT_TRUE(refused("allows no bias", [&](Linear& c) { raw(c).epilogue.bias = floats; }));
  EXPECT_TRUE(refused("allows no activation", [&](Linear& c) { raw(c).epilogue.activation = Activation::relu; }));
  EXPECT_TRUE(refused("allows no residual", [&](Linear& c) { raw(c).epilogue.residual = floats; }));
  EXPECT_TRUE(refused("allows no x_scale", [&](Linear& c) { raw(c).epilogue.x_scale = scales_.view(); }));
  EXPECT_TRUE(refused("out_scale goes with an 8-bit output", [&](Linear& c) { raw(c).epilogue.out_scale = 1; }));
}

TEST_F(Int8Refusal, OfCodesAsOutput) {
  const auto coded = [](Linear& c) -> Linear& { return writing(DType::int8, c); };
  for (const float scale : {0.0F, -1.0F, NAN, INFINITY, 1e-39F}) {
    EXPECT_TRUE(refused("must be positive and finite", [&](Linear& c) { coded(c).epilogue.out_scale = scale; }))
        << scale;
  }
  EXPECT_TRUE(mistyped("the residual is int8", [&](Linear& c) { c.epilogue.residual = coded(c).y; }));
  EXPECT_TRUE(mistyped("the bias is int8", [&](Linear& c) { c.epilogue.bias = {c.x.data, DType::int8, 1, 6}; }));
  const Weight unstructured(Matrix(6, 8).integers(1).view(), Pattern::unstructured);
  EXPECT_TRUE(mistyped("only a weight in 2:4 or blocks writes 8 bits", [&](Linear& c) {
    c = {floats_.view(), unstructured.view(), coded(c).y};
  }));
}

}  // namespace
}  // namespace nullskip::test
