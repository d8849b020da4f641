#include "core/dispatcher.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "core/tuning_file.h"
#include "core/tuning_key.h"

namespace nullskip {
namespace {

// A key leaves out strides and the epilogue, but estimates know them. So a winner serves a call unless its estimate,
// over the lowest one, is this much worse than it was in the call that it won.
constexpr double kUnsuited = 1.15;

// For all dispatchers. A fork holds it, so that the child gets them whole and unlocked.
std::mutex mutex;

[[gnu::constructor]] void guard_forks() {
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

}  // namespace

Decision Dispatcher::decide(const Problem& problem) {
  if (forced_kernel(table_) != nullptr) {
    const Kernel* forced = &choose(table_, problem);
    return {{forced}, forced, Reason::forced};
  }
  const Signature signature(problem);
  const std::scoped_lock lock(mutex);
  follow_cache_setting();
  if (const Decision* known = decisions_.find(signature)) return *known;
  const Decision decision = decide_afresh(problem);
  decisions_.put(signature, decision);
  return decision;
}

std::string Dispatcher::key(const Problem& problem) const { return tuning_key(hardware_(problem.device()), problem); }

std::optional<TuningRecord> Dispatcher::record(const Problem& problem) {
  const std::scoped_lock lock(mutex);
  follow_cache_setting();
  const TuningRecord* found = find_record(problem);
  return found == nullptr ? std::nullopt : std::optional(*found);
}

bool Dispatcher::keep(const Problem& problem, const TuningRecord& record) {
  const std::string name = key(problem);
  std::unique_lock lock(mutex);
  follow_cache_setting();
  records_.put(name, record);
  decisions_ = {};
  const std::filesystem::path file = file_;
  lock.unlock();
  return save_tuning_record(file, name, record);
}

void Dispatcher::follow_cache_setting() {
  if (hardware_ == nullptr) return;
  const std::string_view setting = cache_setting();
  if (cache_setting_ == setting) return;
  file_ = tuning_file();
  records_ = load_tuning_table(file_);
  decisions_ = {};
  cache_setting_ = setting;
}

const TuningRecord* Dispatcher::find_record(const Problem& problem) {
  return records_.items().empty() || problem.tokens() == 0 ? nullptr : records_.find(key(problem));
}

Decision Dispatcher::decide_afresh(const Problem& problem) {
  const Kernel* cheapest = &choose(table_, problem);
  const TuningRecord* record = find_record(problem);
  if (record == nullptr) return {{cheapest}, cheapest, Reason::estimate};
  const Timing& winner = record->timings.front();
  if (const auto row = std::ranges::find(table_, winner.kernel, &Kernel::name); row != table_.end()) {
    const Candidate tuned = assess(**row, problem);
    const double limit_us = kUnsuited * record->handicap * cheapest->estimated_us(problem);
    if (tuned.refusal == nullptr && tuned.estimated_us <= limit_us) {
      return {{*row, winner.settings}, cheapest, Reason::tuned};
    }
  }
  return {{cheapest}, cheapest, Reason::unsuited};
}

}  // namespace nullskip
