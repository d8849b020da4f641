#include "core/dispatcher.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <set>
#include <thread>

#include "api/together.h"
#include "cache_folder.h"
#include "core/tuning_file.h"
#include "core/tuning_key.h"
#include "support.h"

namespace nullskip::test {
namespace {

std::atomic<int> estimates = 0;
std::string launches;

template <char kLetter>
void note(std::span<const Problem> problems, const Context& /*context*/) {
  launches += kLetter + std::to_string(problems[0].settings.splits) + "x" + std::to_string(problems.size()) + " ";
}

template <char kLetter>
void note_one(const Problem& problem, const Context& context) {
  note<kLetter>({&problem, 1}, context);
}

constexpr Kernel kUsual{.name = "usual",
                        .pattern = Pattern::semi,
                        .device = DeviceKind::cpu,
                        .supports = supports_all,
                        .workspace_bytes = no_workspace,
                        .estimated_us = [](const Problem&) { return ++estimates, 10.0; },
                        .launch = note_one<'u'>,
                        .launch_together = note<'u'>};

// It needs an aligned x, and is slow unless x's rows are contiguous.
constexpr Kernel kSpecial{
    .name = "special",
    .pattern = Pattern::semi,
    .device = DeviceKind::cpu,
    .supports = [](const Problem& p) { return std::bit_cast<std::uintptr_t>(p.x.data) % 16 == 0 ? nullptr : "no"; },
    .workspace_bytes = [](const Problem& p) -> std::size_t { return 16 * p.settings.splits; },
    .estimated_us = [](const Problem& p) { return p.x.col_stride == 1 ? 15.0 : 30.0; },
    .launch = note_one<'s'>};

constexpr const Kernel* kTable[] = {&kUsual, &kSpecial};
constexpr Choice kWinner{&kSpecial, {.splits = 4}};

alignas(16) float memory[4096];

Problem problem_of(std::int64_t tokens = 16, int x_at = 0, int y_at = 1024) {
  return {.x = {memory + x_at, DType::float32, tokens, 8, {}, 8},
          .weight = {{Pattern::semi, Layout::cpu, DType::float32, 8, 8}},
          .output = {.y = {memory + y_at, DType::float32, tokens, 8, {}, 8}},
          .threads = 1};
}

Dispatcher new_dispatcher() {
  return Dispatcher(kTable, [](Device) { return "hardware"; });
}

class Dispatch : public testing::Test {
 protected:
  bool tune(const char* winner = "special") {
    return dispatcher_.keep(problem_of(), {1.5, {{winner, kWinner.settings, 7}}});
  }

  Reason reason(const Problem& problem = problem_of()) { return dispatcher_.decide(problem).reason; }

  CacheFolder folder_;
  Dispatcher dispatcher_ = new_dispatcher();
};

TEST_F(Dispatch, RemembersDecisionsWhateverTheAddresses) {
  dispatcher_.decide(problem_of());
  estimates = 0;
  EXPECT_EQ(dispatcher_.decide(problem_of(16, 64, 2048)).choice, Choice{&kUsual});
  EXPECT_EQ(estimates, 0);
  dispatcher_.decide(problem_of(16, 1));
  EXPECT_EQ(estimates, 1);
}

TEST_F(Dispatch, RemembersOnlySoMany) {
  for (int tokens = 1; tokens < 10000; ++tokens) dispatcher_.decide(problem_of(tokens));
  estimates = 0;
  dispatcher_.decide(problem_of(9000));
  EXPECT_EQ(estimates, 0);
  dispatcher_.decide(problem_of(1));
  EXPECT_EQ(estimates, 1);
}

TEST_F(Dispatch, TakesTheWinnerAtOnceOverItsRangeOfTokens) {
  EXPECT_EQ(reason(), Reason::estimate);
  EXPECT_TRUE(tune());
  for (const int tokens : {0, 8, 9, 16, 17}) {
    const Choice expected = tokens == 9 || tokens == 16 ? kWinner : Choice{&kUsual};
    EXPECT_EQ(dispatcher_.decide(problem_of(tokens)).choice, expected) << tokens;
  }
  EXPECT_EQ(new_dispatcher().decide(problem_of()).choice, kWinner);
  EXPECT_EQ(Dispatcher(kTable).decide(problem_of()).reason, Reason::estimate);
  EXPECT_EQ(Dispatcher(kTable, [](Device) { return "other"; }).decide(problem_of()).reason, Reason::estimate);
}

TEST_F(Dispatch, PassesOverAWinnerThatRefusesIsUnsuitedOrUnknown) {
  tune();
  Problem feature_major = problem_of();
  feature_major.x = transposed(MatrixView{memory, DType::float32, 8, 16});
  EXPECT_EQ(reason(), Reason::tuned);
  EXPECT_EQ(reason(problem_of(16, 1)), Reason::unsuited);
  EXPECT_EQ(reason(feature_major), Reason::unsuited);
  tune("from another release");
  EXPECT_EQ(reason(), Reason::unsuited);
  EXPECT_EQ(dispatcher_.decide(problem_of()).choice, Choice{&kUsual});
}

TEST_F(Dispatch, ObeysAForcedKernelAboveAll) {
  tune();
  EXPECT_EQ(reason(), Reason::tuned);
  const ForcedKernel forced("special");
  EXPECT_EQ(reason(), Reason::forced);
  EXPECT_EQ(dispatcher_.decide(problem_of()).choice, Choice{&kSpecial});
}

TEST_F(Dispatch, ReadsTheFileOnceForEachFolder) {
  tune();
  {
    const CacheFolder other;
    EXPECT_EQ(reason(), Reason::estimate);
  }
  EXPECT_EQ(reason(), Reason::tuned);
  std::filesystem::remove(tuning_file());
  EXPECT_EQ(reason(problem_of(15)), Reason::tuned);
}

TEST_F(Dispatch, KeepsAResultThatItCannotSave) {
  std::filesystem::create_directory(tuning_file());
  EXPECT_FALSE(tune());
  EXPECT_EQ(reason(), Reason::tuned);
}

TEST_F(Dispatch, GivesSettingsToALoneLaunchButLeavesASharedOne) {
  tune();
  const auto launches_of = [&](int products) {
    Together together(dispatcher_);
    for (int i = 0; i < products; ++i) together.add(problem_of(16, 0, 1024 + 256 * i));
    EXPECT_EQ(together.workspace_bytes(), 64);
    launches.clear();
    together.run({.workspace = std::as_writable_bytes(std::span(memory).last(16))});
    return launches;
  };
  EXPECT_EQ(launches_of(1), "s4x1 ");
  EXPECT_EQ(launches_of(3), "u0x3 ");
}

TEST_F(Dispatch, ServesThreadsAndForkedChildren) {
  tune();
  std::atomic<int> wrong = 0;
  const auto keep_deciding = [&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i) {
      const int tokens = i % 5000;
      wrong += (reason(problem_of(tokens)) == Reason::tuned) == (tokens > 8 && tokens <= 16) ? 0 : 1;
    }
  };
  const std::jthread threads[] = {std::jthread(keep_deciding), std::jthread(keep_deciding)};
  for (int i = 0; i < 10; ++i) {
    tune();
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      _exit(reason() == Reason::tuned ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
  EXPECT_EQ(wrong, 0);
}

TEST(TuningKey, TellsApartWhatChangesTheBestKernel) {
  Problem problem = problem_of();
  Format& format = problem.weight.format;
  EXPECT_EQ(tuning_key("cpu", problem), "cpu, threads 1; 2:4; float32 weight; float32 x; 8x8; 9-16 tokens");
  std::set keys{tuning_key("cpu", problem)};
  const auto is_new = [&](auto& field, auto value) {
    field = value;
    return keys.insert(tuning_key("cpu", problem)).second;
  };
  EXPECT_TRUE(is_new(problem.threads, 2) && is_new(problem.x.dtype, DType::int8) && is_new(format.dtype, DType::int8));
  EXPECT_TRUE(is_new(format.fast_accum, true) && is_new(format.out, 100) && is_new(format.in, 100));
  EXPECT_TRUE(is_new(format.pattern, Pattern::block) && is_new(format.block, BlockShape{10, 10}));
  EXPECT_TRUE(is_new(format.blocks, 20) && is_new(format.blocks, 30) && is_new(format.pattern, Pattern::unstructured));
  EXPECT_TRUE(is_new(format.gapped, true) && is_new(format.entries, 3000));
  EXPECT_FALSE(is_new(format.entries, 3100) || is_new(format.activations, DType::int8));
}

}  // namespace
}  // namespace nullskip::test
