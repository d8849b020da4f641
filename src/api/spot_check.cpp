#include "api/spot_check.h"

#include <algorithm>
#include <cmath>

#include "formats/dense_row.h"

namespace nullskip {
namespace {

constexpr std::int64_t kTokens = 7;
constexpr std::int64_t kFeatures = 61;

// At most `most` of [0, size), evenly spread from the first to the last.
std::vector<std::int64_t> spread(std::int64_t size, std::int64_t most) {
  const std::int64_t count = std::min(size, most);
  std::vector<std::int64_t> indices{0};
  for (std::int64_t i = 1; i < count; ++i) indices.push_back(i * (size - 1) / (count - 1));
  return indices;
}

std::vector<float> read_row(const Runner& run, const MatrixView& matrix, std::int64_t row) {
  std::vector<std::byte> bytes(matrix.cols * size_of(matrix.dtype));
  run.read(bytes, rows_of(matrix, row, 1).data);
  std::vector<float> values(matrix.cols);
  for (std::int64_t i = 0; i < matrix.cols; ++i) values[i] = load({.data = bytes.data(), .dtype = matrix.dtype}, 0, i);
  return values;
}

struct Terms {
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;

  Terms(const std::vector<float>& x, const std::vector<float>& weights, double scale) {
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double term = scale * x[i] * weights[i];
      sum += term;
      magnitudes += std::abs(term);
      squares += term * term;
    }
  }
};

double tolerance(const Problem& problem, const Terms& terms) {
  const double rounding = problem.output.y.dtype == DType::bfloat16 ? 0x1p-8 : 0x1p-11;  // float32's may be TF32's
  const double of_result = 2 * rounding * std::abs(terms.sum) + 0x1p-23;  // or two of float16's subnormal steps
  if (problem.x.dtype == DType::int8) return of_result;
  if (problem.x.dtype == DType::float8_e4m3fn) {  // Hopper's tensor cores keep about 14 bits of these sums
    return of_result + (problem.weight.format.fast_accum ? 0x1p-9 : 0x1p-10) * terms.magnitudes;
  }
  // The caller's dense product may round operands and partial sums too, and such errors add up as squares.
  return of_result + 4 * rounding * std::sqrt(terms.squares) + 0x1p-17 * terms.magnitudes;
}

// The weight's own infinities and NaNs, or an overflow of y, say nothing about a kernel.
bool can_hold(DType dtype, double magnitude) { return magnitude < (dtype == DType::float16 ? 6e4 : 1e38); }

}  // namespace

SpotCheck::SpotCheck(const Problem& problem, const Runner& run) : y_(problem.output.y), run_(run) {
  const Output& output = problem.output;
  WeightView weight = problem.weight;
  std::vector<std::byte> on_host;
  if (weight.device.kind != DeviceKind::cpu) {
    on_host.resize(weight.bytes);
    run.read(on_host, weight.data);
    weight.data = on_host.data();
  }
  std::vector<float> row_scales(problem.out(), 1);
  if (output.row_scales != nullptr) run.read(row_scales, output.row_scales);

  std::vector<std::vector<float>> xs;
  std::vector<double> x_scales;
  for (const std::int64_t token : spread(problem.tokens(), kTokens)) {
    tokens_.push_back({token});
    xs.push_back(read_row(run, problem.x, token));
    x_scales.push_back(output.x_scale.data == nullptr ? 1 : read_row(run, output.x_scale, token)[0]);
  }
  for (const std::int64_t feature : spread(problem.out(), kFeatures)) {
    const std::vector<float> weights = dense_row(weight, feature);
    for (std::size_t i = 0; i < tokens_.size(); ++i) {
      const Terms terms(xs[i], weights, x_scales[i] * row_scales[feature] * output.sum_factor);
      const Spot spot{feature, terms.sum, tolerance(problem, terms)};
      if (can_hold(y_.dtype, std::abs(spot.value) + spot.tolerance)) tokens_[i].spots.push_back(spot);
    }
  }
}

void SpotCheck::poison() const {
  const std::vector<std::byte> nans(y_.cols * size_of(y_.dtype), std::byte{0xFF});
  for (const Token& token : tokens_) run_.write(rows_of(y_, token.index, 1).data, nans);
}

bool SpotCheck::is_right() const {
  return std::ranges::all_of(tokens_, [&](const Token& token) {
    const std::vector<float> row = read_row(run_, y_, token.index);
    return std::ranges::all_of(
        token.spots, [&](const Spot& spot) { return std::abs(row[spot.feature] - spot.value) <= spot.tolerance; });
  });
}

}  // namespace nullskip
