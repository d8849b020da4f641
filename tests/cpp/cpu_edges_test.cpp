// Every CPU kernel at the edges of its blocks, windows and tiles, and how they share their work out.
#include <algorithm>
#include <cstdlib>

#include "cpu/tiling.h"
#include "cpu/unstructured_cursor.h"
#include "cpu_kernels.h"
#include "products.h"

namespace nullskip::test {
namespace {

constexpr DType kValueTypes[] = {DType::float32, DType::float16, DType::bfloat16, DType::int8, DType::float8_e4m3fn};

// Small integers sum to the same bytes in any order, and the epilogue then scales them alike.
void expect_all_agree(const Matrix& x, const Weight& weight, DType y_type = DType::float32, int threads = 1) {
  const Format format = weight.view().format;
  const auto result = [&](const char* kernel) {
    std::vector<std::int32_t> y(x.view().rows * format.out, -1);
    const ForcedKernel forced(kernel);
    int calls = 0;
    run_linear({x.view(), weight.view(), {y.data(), y_type, x.view().rows, format.out}},
               fresh_threads(threads, &calls));
    return y;
  };
  std::vector<std::int32_t> unused(x.view().rows * format.out);
  const auto kernels = kernels_for({x.view(), weight.view(), {unused.data(), y_type, x.view().rows, format.out}});
  ASSERT_GE(kernels.size(), 3);
  const std::vector<std::int32_t> expected = result(kernels[0]);
  EXPECT_NE(std::ranges::count(expected, 0), std::ssize(expected)) << "the reference is trivial";
  for (const char* kernel : std::span(kernels).subspan(1)) {
    EXPECT_TRUE(result(kernel) == expected)
        << kernel << ": " << format.out << " x " << format.in << " x " << x.view().rows << ", " << format.dtype;
  }
}

Weight packed_as(Pattern pattern, Matrix dense, DType dtype, BlockShape block = {16, 12}) {
  const MutableMatrixView view = dense.view();
  if (pattern == Pattern::unstructured) return {view, unstructured_as(dtype)};
  if (pattern == Pattern::block) {
    prune_blocks(view, block, 0.5, view);
    return {view, blocks_as(block, dtype)};
  }
  prune(view, pattern, view);
  return {view, Format{pattern, Layout::cpu, dtype, view.rows, view.cols}};
}

Matrix thin(std::int64_t out, std::int64_t in, double density) {
  return thin_integers(out, in, DType::float32, 1, [&](std::int64_t) { return density; });
}

// Codes with a scale of 1, which is what a row with a 127 gets, or in e4m3 one with a 448.
Matrix with_unit_scales(Matrix dense, DType dtype) {
  if (is_float(dtype)) return dense;
  const MutableMatrixView view = dense.view();
  const float largest = dtype == DType::int8 ? 127 : 448;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    for (std::int64_t column = 0; column < view.cols; column += 4) {
      if (dense.at(row, column) != 0) dense.set(row, column, largest);
    }
  }
  return dense;
}

TEST(CpuEdges, OfInputs) {
  int turn = 0;
  for (const Pattern pattern : kPatterns) {
    for (const int edge : {128, 256, 1024, 2048, 16384, 16384 + 2048}) {
      for (const int in : {edge - 1, edge, edge + 1}) {
        const DType dtype = kFloatTypes[turn++ % 3];
        expect_all_agree(Matrix(2, in, dtype).integers(2), packed_as(pattern, thin(18, in, 0.3), dtype));
      }
    }
  }
}

// Each row starts with another number of neighbours, so the longest steps cross a window's end at every offset.
TEST(CpuEdges, OfTheLongestSteps) {
  constexpr int kRows = 256;
  constexpr int kInputs = 17000;
  int index = 0;
  const Matrix dense = Matrix(kRows, kInputs).filled([&] {
    const auto [row, column] = std::div(index++, kInputs);
    return column < row % 16 || column % unstructured::kLongestGap == row / 16 ? 1.0F : 0.0F;
  });
  const Weight weight(dense.view(), unstructured_as(DType::float32));
  ASSERT_TRUE(weight.view().format.gapped);
  expect_all_agree(Matrix(1, kInputs).integers(2), weight);
}

TEST(CpuEdges, OfTokensAndOutputs) {
  for (const Pattern pattern : kPatterns) {
    const Weight weight = packed_as(pattern, thin(21, 70, 0.5), DType::float32);
    for (int tokens = 1; tokens <= 98; ++tokens) expect_all_agree(Matrix(tokens, 70).integers(2), weight);
    for (const int out : {63, 64, 65, 511, 513, 1023, 1024, 1025}) {
      expect_all_agree(Matrix(5, 50).integers(2), packed_as(pattern, thin(out, 50, 0.5), DType::float16));
    }
  }
}

// Rows that are far thinner or denser than their weight leave the usual path of a kernel that goes by the mean.
TEST(CpuEdges, OfEveryDensityAndType) {
  int turn = 0;
  for (const double density : {0.004, 0.03, 0.06, 0.1, 0.13, 0.16, 0.2, 0.3, 0.5, 1.0}) {
    for (const bool skewed : {false, true}) {
      const DType dtype = kValueTypes[turn++ % 5];
      Matrix dense = thin_integers(20, 4500, DType::float32, 1, [&](std::int64_t row) {
        return !skewed || row > 3 ? density : std::min(1.0, density * static_cast<double>(row * row) / 4);
      });
      const Weight weight = packed_as(Pattern::unstructured, with_unit_scales(std::move(dense), dtype), dtype);
      for (const int tokens : {1, 17}) expect_all_agree(Matrix(tokens, 4500).integers(2), weight);
    }
  }
}

TEST(CpuEdges, Int8IsExactAtItsExtremes) {
  int index = 0;
  const auto extreme = [&] { return ++index % 7 < 2 ? 127.0F : -128.0F; };
  for (const BlockShape block : {BlockShape{}, {16, 12}, {5, 4}, {64, 64}}) {
    for (const auto& [tokens, in] : {std::pair{1, 2049}, {17, 1027}, {97, 255}, {3, 5}}) {
      const Pattern pattern = block.rows == 0 ? Pattern::semi : Pattern::block;
      const Weight weight = packed_as(pattern, Matrix(70, in).filled(extreme), DType::int8, block);
      for (const Strides strides : {Strides::contiguous, Strides::transposed}) {
        expect_all_agree(Matrix(tokens, in, DType::int8, strides).filled(extreme), weight, DType::int32);
      }
    }
  }
}

// All of the non-zeros lie in the first tenth of the rows.
Matrix top_heavy(std::int64_t out, std::int64_t in) {
  return thin_integers(out, in, DType::float32, 1, [&](std::int64_t row) { return row < out / 10 ? 0.9 : 0.0; });
}

TEST(CpuShares, OfASkewedWeightCoverEveryRow) {
  const Matrix dense = top_heavy(2600, 200);
  for (const Weight& weight :
       {Weight(dense.view(), unstructured_as(DType::float32)), {dense.view(), blocks_as({24, 8}, DType::float32)}}) {
    for (const int threads : {2, 7}) expect_all_agree(Matrix(9, 200).integers(2), weight, DType::float32, threads);
  }
}

TEST(CpuShares, HoldEquallyManyValues) {
  constexpr cpu::TiledKernel kKernel{.token_multiple = 1,
                                     .tile_tokens = 1,
                                     .tile_features = 1 << 20,
                                     .block_columns = 16,
                                     .serial_us = [](const Problem&) { return 1e6; },
                                     .compute = nullptr,
                                     .values_before = cpu::entries_before};
  const Weight weight(top_heavy(10240, 1000).view(), unstructured_as(DType::float16));
  const Matrix x(1, 1000);
  const Problem problem{.x = x.view(), .weight = weight.view(), .output = {}, .threads = 4};
  const cpu::Tiling tiling(kKernel, problem);
  ASSERT_EQ(tiling.shares(), 4);
  const std::int64_t all = cpu::entries_before(problem, problem.out());
  for (int share = 0; share < 4; ++share) {
    const std::int64_t own = cpu::entries_before(problem, tiling.share_start(share + 1)) -
                             cpu::entries_before(problem, tiling.share_start(share));
    EXPECT_LT(own, all / 3) << share;
  }
}

}  // namespace
}  // namespace nullskip::test
