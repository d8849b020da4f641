// Checks a kernel's result on a sample of tokens and features, against sums that the host takes in double precision.
#pragma once

#include <cstdint>
#include <vector>

#include "api/runner.h"
#include "core/kernel.h"

namespace nullskip {

class SpotCheck {
 public:
  // The problem has a float y, contiguous rows, and no bias, activation or residual. No size is zero.
  SpotCheck(const Problem& problem, const Runner& run);

  // Fills the sampled tokens of y with NaN, calls `launch`, and tells whether they are right then.
  template <class Launch>
  [[nodiscard]] bool passes(Launch launch) const {
    poison();
    launch();
    return is_right();
  }

 private:
  struct Spot {
    std::int64_t feature;
    double value;
    double tolerance;
  };

  struct Token {
    std::int64_t index;
    std::vector<Spot> spots;
  };

  void poison() const;
  [[nodiscard]] bool is_right() const;

  MutableMatrixView y_;
  const Runner& run_;
  std::vector<Token> tokens_;
};

}  // namespace nullskip
