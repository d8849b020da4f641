// The results of tuning, and their form as text, which docs/tuning.md describes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/kernel.h"
#include "core/lru.h"

namespace nullskip {

struct Timing {
  std::string kernel;  // which this build need not have
  Settings settings;
  double us;

  bool operator==(const Timing&) const = default;
};

struct TuningRecord {
  double handicap;              // the winner's estimate over the lowest one, in the call that was timed
  std::vector<Timing> timings;  // the winner, and then each other kernel at its best

  bool operator==(const TuningRecord&) const = default;
};

inline constexpr std::size_t kMostTuningRecords = 4096;

using TuningTable = Lru<std::string, TuningRecord, kMostTuningRecords>;

std::string to_text(const TuningTable& table);

// Gives nothing if the text is in a later format. Otherwise it takes the lines that are sound, if any.
std::optional<TuningTable> parse_tuning_table(std::string_view text);

}  // namespace nullskip
