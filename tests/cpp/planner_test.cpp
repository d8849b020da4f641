#include "core/planner.h"

#include <set>
#include <string>

#include "cpu/processor.h"
#include "support.h"

namespace nullskip::test {
namespace {

template <int kUs>
constexpr Kernel fake(const char* name, DeviceKind device = DeviceKind::cpu,
                      decltype(Kernel::supports) supports = supports_all) {
  return {name, Pattern::semi, device, supports, no_workspace, [](const Problem&) -> double { return kUs; }, nullptr};
}

constexpr Kernel kSlow = fake<9>("slow");
constexpr Kernel kFast = fake<2>("fast");
constexpr Kernel kTied = fake<2>("tied");
constexpr Kernel kElsewhere = fake<1>("elsewhere", DeviceKind::cuda);
constexpr Kernel kPicky = fake<1>("picky", DeviceKind::cpu, [](const Problem&) { return "it is picky"; });
constexpr const Kernel* kTable[] = {&kElsewhere, &kPicky, &kSlow, &kFast, &kTied};

TEST(Planner, TakesTheFirstOfTheCheapestKernelsThatAgree) { EXPECT_STREQ(choose(kTable, {}).name, "fast"); }

TEST(Planner, GivesAnEstimateOrAReason) {
  EXPECT_EQ(assess(kSlow, {}).refusal, nullptr);
  EXPECT_EQ(assess(kSlow, {}).estimated_us, 9);
  EXPECT_STREQ(assess(kPicky, {}).refusal, "it is picky");
  EXPECT_STREQ(assess(kElsewhere, {}).refusal, "it is for another device");
}

TEST(Planner, ListsTheReasonsWhenNoKernelAgrees) {
  EXPECT_TRUE(refuses(Status::unsupported, "picky: it is picky", [] { choose(KernelTable(kTable).first(2), {}); }));
}

TEST(Planner, OffersGroupScalesOnlyToKernelsThatTakeThem) {
  Kernel grouping = kSlow;
  grouping.takes_group_scales = true;
  const Kernel* table[] = {&kFast, &grouping};
  const float scale = 1;
  Problem problem{};
  problem.group_scales.x.data = &scale;
  EXPECT_EQ(cheapest_kernel(table, problem), &grouping);
  EXPECT_EQ(cheapest_kernel(kTable, problem), nullptr);
}

TEST(Planner, ObeysTheEnvironmentOnEveryCall) {
  const auto chosen = [](const char* name) {
    const ForcedKernel forced(name);
    return choose(kTable, {}).name;
  };
  EXPECT_STREQ(chosen("slow"), "slow");
  EXPECT_STREQ(chosen(""), "fast");
  EXPECT_TRUE(refuses(Status::invalid_value, "'fas', which is no kernel", [&] { chosen("fas"); }));
  EXPECT_TRUE(refuses(Status::invalid_value, "cannot run this call: it is picky", [&] { chosen("picky"); }));
}

TEST(KernelTable, NamesAreUnique) {
  std::set<std::string> names;
  for (const KernelInfo& kernel : kernels()) EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
  EXPECT_TRUE(names.contains("semi.cpu.reference"));
}

// Planning reads no memory, so any aligned address will do.
Plan plan_on_cpu(const Format& format, std::int64_t tokens, int threads = 1) {
  alignas(16) static float nothing[4];
  return plan({{nothing, DType::float32, tokens, format.in},
               {format, nothing, packed_bytes(format)},
               {nothing, DType::float32, tokens, format.out}},
              {.threads = {[](std::int64_t, Threads::Body, void*, void*) {}, nullptr, threads}});
}

Plan plan_on_cpu(std::int64_t out, std::int64_t in, std::int64_t tokens, int threads = 1) {
  return plan_on_cpu({Pattern::semi, Layout::cpu, DType::float32, out, in}, tokens, threads);
}

TEST(CpuPlan, UsesTheBestInstructionSetAndTheRightRegime) {
  const std::string set = backend(DeviceKind::cpu).version;
  EXPECT_EQ(set, cpu::name(cpu::level()));
  EXPECT_STRNE(backend(DeviceKind::cpu).detail, "");
  for (const std::int64_t size : {16, 384, 4096}) {
    EXPECT_EQ(plan_on_cpu(size, size, 1).kernel, "semi." + set + ".decode");
    EXPECT_EQ(plan_on_cpu(size, size, 256, 8).kernel, "semi." + set + ".prefill");
  }
}

TEST(CpuPlan, IsTheSameOnAnyNumberOfThreads) {
  const Format format{Pattern::block, Layout::cpu, DType::float32, 64, 4096, {16, 16}, 512};
  for (int tokens = 1; tokens <= 40; ++tokens) {
    for (const int threads : {2, 16}) {
      EXPECT_STREQ(plan_on_cpu(format, tokens, threads).kernel, plan_on_cpu(format, tokens).kernel) << tokens;
    }
  }
}

TEST(CpuPlan, TheWorkspaceIsBoundedForEachThread) {
  EXPECT_EQ(plan_on_cpu(64, 64, 1, 16).workspace_bytes, 0);
  for (const std::int64_t tokens : {1, 8, 100, 1 << 30}) {
    EXPECT_LE(plan_on_cpu(kMaxFeatures, kMaxFeatures, tokens, 4).workspace_bytes, 4 * (550 << 10));
  }
}

TEST(CpuPlan, NeverTakesTheReferenceForBlocks) {
  for (const int side : {1, 16, 128}) {
    for (const int blocks : {0, 1, (4096 / side) * (4096 / side)}) {
      const Format format{Pattern::block, Layout::cpu, DType::float32, 4096, 4096, {side, side}, blocks};
      for (const int tokens : {1, 256, 1 << 20}) {
        const std::string kernel = plan_on_cpu(format, tokens).kernel;
        EXPECT_NE(kernel, "block.cpu.reference");
        if (blocks > 1) {
          EXPECT_EQ(kernel.ends_with(".decode"), tokens == 1) << kernel;
        }
      }
    }
  }
}

TEST(CpuPlan, NeverTakesTheReferenceForUnstructuredWeights) {
  for (const std::int64_t size : {std::int64_t{4096}, kMaxFeatures}) {
    for (const int entries : {0, 1 << 10, 1 << 23}) {
      const Format format{
          .pattern = Pattern::unstructured, .layout = Layout::cpu, .out = size, .in = size, .entries = entries};
      for (const int tokens : {1, 256, 1 << 20}) {
        const Plan chosen = plan_on_cpu(format, tokens);
        EXPECT_STRNE(chosen.kernel, "unstructured.cpu.reference");
        EXPECT_LE(chosen.workspace_bytes, 550 << 10);
      }
    }
  }
}

}  // namespace
}  // namespace nullskip::test
