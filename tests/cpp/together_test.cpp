#include "api/together.h"

#include <deque>
#include <string>

#include "api/double.h"
#include "api/linear.h"
#include "products.h"

namespace nullskip::test {
namespace {

constexpr std::int64_t kIn = 64;

struct Member {
  Pattern pattern = Pattern::unstructured;
  std::int64_t out = 48;
  std::optional<std::int64_t> inner;  // of a double, whose second factor is unstructured
  DType dtype = DType::float16;
};

// Layers of integers on one x, each with a bias and a residual that lies in its y.
class Layers {
 public:
  Layers(Device device, std::int64_t tokens, const std::vector<Member>& members,
         Dispatcher& dispatcher = main_dispatcher())
      : device_(device),
        host_x_(Matrix(tokens, kIn, DType::float16).integers(0)),
        x_(device, host_x_),
        together_(dispatcher) {
    for (const Member& member : members) add(member);
  }

  void run() {
    with_workspace(device_, together_.workspace_bytes(), [&](const Context& context) { together_.run(context); });
  }

  void expect_exact() {
    run();
    for (std::size_t i = 0; i < ys_.size(); ++i) {
      EXPECT_TRUE(values_of(ys_[i]) == expected_[i]) << "member " << i << ", " << x_.view().rows << " tokens";
    }
  }

 private:
  const Factor& factor(Pattern pattern, std::int64_t out, std::int64_t in, DType dtype) {
    return factors_.emplace_back(pattern, Matrix(out, in, dtype).integers(factors_.size() + 1), device_, dtype);
  }

  void add(const Member& member) {
    const Matrix bias = Matrix(1, member.out, DType::float16).integers(ys_.size() + 10);
    const Matrix residual = Matrix(x_.view().rows, member.out, DType::float16).integers(ys_.size() + 20);
    const MutableMatrixView y = ys_.emplace_back(device_, residual).view();
    const Epilogue epilogue{biases_.emplace_back(device_, bias).view(), Activation::relu, y};
    const Factor& first = factor(member.pattern, member.inner.value_or(member.out), kIn, member.dtype);
    const Matrix sums = dense_product(host_x_, first.dense);
    if (!member.inner) {
      together_.add(checked_problem({x_.view(), first.weight.view(), y, epilogue}, {}));
      return expected_.push_back(finished(sums, bias, residual));
    }
    const Factor& second = factor(Pattern::unstructured, member.out, *member.inner, member.dtype);
    const DoubleLinear call{x_.view(), first.weight.view(), second.weight.view(), find_shift(first.dense.view()), y,
                            epilogue};
    together_.add(checked_factors(call, intermediate_type(call), {}));
    expected_.push_back(finished(dense_product(sums, second.dense), bias, residual));
  }

  Device device_;
  Matrix host_x_;
  Mirror x_;
  Together together_;
  std::deque<Factor> factors_;
  std::deque<Mirror> biases_;
  std::deque<Mirror> ys_;
  std::vector<std::vector<float>> expected_;
};

class SharedInput : public testing::TestWithParam<Device> {};

INSTANTIATE_TEST_SUITE_P(All, SharedInput, testing::ValuesIn(devices()), device_name);

TEST_P(SharedInput, GivesEachLayerItsOwnResult) {
  const std::vector<Member> kGroups[] = {{{.out = 300}, {.out = 17}},
                                         {{.out = 96}, {.out = 33}, {.out = 1}},
                                         {{.inner = 80}, {.out = 20, .inner = 24}, {.out = 130, .inner = 56}},
                                         {{.inner = 80}, {}, {.inner = 32}},
                                         {{Pattern::semi}, {Pattern::block, 32, 48}, {}},
                                         {{Pattern::semi, 200}, {Pattern::semi, 8}, {Pattern::semi, 70}},
                                         {{.dtype = DType::bfloat16}, {}, {.dtype = DType::float32}},
                                         {{.inner = 0}, {.out = 0}, {.inner = 16}}};
  for (const std::vector<Member>& members : kGroups) {
    for (const int tokens : {0, 1, 2, 3, 8, 9, 70}) Layers(GetParam(), tokens, members).expect_exact();
  }
}

// Kernels that only note their launches: each problem's `out`.
std::string launches;

void note(std::span<const Problem> problems, const Context& /*context*/) {
  launches += "(";
  for (const Problem& problem : problems) {
    if (launches.back() != '(') launches += ' ';
    launches += std::to_string(problem.out());
  }
  launches += ")";
}

constexpr Kernel noting(Pattern pattern, bool shares) {
  return {.name = "noting",
          .pattern = pattern,
          .device = DeviceKind::cpu,
          .supports = supports_all,
          .workspace_bytes = no_workspace,
          .estimated_us = [](const Problem&) { return 1.0; },
          .launch =
              [](const Problem& problem, const Context& context) {
                note({&problem, 1}, context);
              },
          .launch_together = shares ? note : nullptr};
}

std::string launches_of(const std::vector<Member>& members, std::int64_t tokens = 1) {
  static constexpr Kernel kSharing = noting(Pattern::unstructured, true);
  static constexpr Kernel kAlone = noting(Pattern::semi, false);
  static constexpr const Kernel* kTable[] = {&kSharing, &kAlone};
  launches.clear();
  Dispatcher dispatcher(kTable);
  Layers({}, tokens, members, dispatcher).run();
  return launches;
}

TEST(Launches, AreSharedByNeighboursOfOneKernelAndType) {
  EXPECT_EQ(launches_of({{.out = 1}, {.out = 2}, {.out = 3}}), "(1 2 3)");
  EXPECT_EQ(launches_of({{.out = 1, .inner = 4}, {.out = 2}, {.out = 3, .inner = 5}}), "(4 2 5)(1 3)");
  EXPECT_EQ(launches_of({{.out = 1}, {.out = 2}, {.out = 3, .dtype = DType::bfloat16}}), "(1 2)(3)");
  EXPECT_EQ(launches_of({{Pattern::semi, 1}, {Pattern::semi, 2}, {.out = 3}}), "(1)(2)(3)");
}

TEST(Launches, LeaveOutWhatIsEmpty) {
  EXPECT_EQ(launches_of({{.out = 0}, {.out = 2}, {.out = 0}}), "(2)");
  EXPECT_EQ(launches_of({{.out = 1}, {.out = 2}}, 0), "");
}

TEST(Launches, RunEveryFirstFactorBeforeAnySecond) {
  EXPECT_EQ(launches_of({{.out = 1, .inner = 4}}), "(4)(1)");
  EXPECT_EQ(launches_of({{.out = 1, .inner = 0}}), "(1)");
  EXPECT_EQ(launches_of({{.out = 1, .inner = 4}, {Pattern::semi, 2}}), "(4)(2)(1)");
}

TEST(SharedInputOnCpu, RefusesOutputsThatOverlap) {
  const Factor factor(Pattern::unstructured, Matrix(8, 8).integers(1), {}, DType::float32);
  const Matrix x = Matrix(1, 8).integers(2);
  const Matrix y(1, 8);
  const Matrix other_y(1, 8);
  const auto refused = [&](std::string_view words, const Linear& other) {
    Together together;
    together.add(checked_problem({x.view(), factor.weight.view(), y.view()}, {}));
    together.add(checked_problem(other, {}));
    return refuses(Status::invalid_value, words, [&] { together.run({}); });
  };
  EXPECT_TRUE(refused("overlaps another output", {x.view(), factor.weight.view(), y.view()}));
  EXPECT_TRUE(refused("overlaps the bias", {x.view(), factor.weight.view(), other_y.view(), {y.view()}}));
  EXPECT_TRUE(refused("overlaps x", {y.view(), factor.weight.view(), other_y.view()}));
}

}  // namespace
}  // namespace nullskip::test
