// Decides which kernel runs a problem: the forced one, else the tuned one, else the planner's. It remembers decisions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "core/lru.h"
#include "core/planner.h"
#include "core/signature.h"
#include "core/tuning_table.h"

namespace nullskip {

struct Choice {
  const Kernel* kernel = nullptr;
  Settings settings = {};

  bool operator==(const Choice&) const = default;

  [[nodiscard]] Problem applied_to(Problem problem) const {
    problem.settings = settings;
    return problem;
  }
  [[nodiscard]] std::size_t workspace_bytes(const Problem& problem) const {
    return kernel->workspace_bytes(applied_to(problem));
  }
  void launch(const Problem& problem, const Context& context) const { kernel->launch(applied_to(problem), context); }
};

enum class Reason : std::int32_t {
  estimate,
  forced,
  tuned,
  unsuited,  // the lowest estimate, since the tuned kernel is unknown, refuses the call, or is much worse for it
};

struct Decision {
  Choice choice;
  const Kernel* untuned = nullptr;  // what would run without tuning
  Reason reason = Reason::estimate;

  [[nodiscard]] bool is_untuned() const { return choice == Choice{untuned}; }
};

// Any thread may call it, also in a forked child.
class Dispatcher {
 public:
  using HardwareName = const char* (*)(Device);

  // Without `hardware`, it knows nothing of tuning, and only `decide` may be called.
  explicit Dispatcher(KernelTable table, HardwareName hardware = nullptr) : table_(table), hardware_(hardware) {}

  [[nodiscard]] KernelTable table() const { return table_; }

  Decision decide(const Problem& problem);

  [[nodiscard]] std::string key(const Problem& problem) const;
  std::optional<TuningRecord> record(const Problem& problem);

  // The record holds from now on in this process. The result tells whether it is in the file too.
  bool keep(const Problem& problem, const TuningRecord& record);

 private:
  static constexpr std::size_t kMostDecisions = 4096;

  // These three need the lock.
  void follow_cache_setting();
  const TuningRecord* find_record(const Problem& problem);
  Decision decide_afresh(const Problem& problem);

  KernelTable table_;
  HardwareName hardware_;
  std::optional<std::string> cache_setting_;  // under which the next two were found
  std::filesystem::path file_;
  TuningTable records_;
  Lru<Signature, Decision, kMostDecisions, Signature::Hash> decisions_;
};

}  // namespace nullskip
