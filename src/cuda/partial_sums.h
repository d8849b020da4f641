// For a problem with too few tiles to fill the GPU. Its inputs are split into ranges, whose bare sums go to the
// workspace side by side. A second kernel adds those in order, and applies the epilogue.
#pragma once

#include <cstddef>

#include "core/kernel.h"

namespace nullskip::cuda {

class PartialSums {
 public:
  PartialSums(const Problem& problem, int splits) : problem_(problem), splits_(splits) {}

  // How many columns lie between the sums of two ranges.
  [[nodiscard]] int pitch() const;
  [[nodiscard]] std::size_t bytes() const;

  // The time that they add to a call.
  [[nodiscard]] double estimated_us() const;

  // The problem with the sums at `memory` as its y, and no epilogue.
  [[nodiscard]] Problem bare_problem(std::byte* memory) const;
  void finish(const std::byte* memory, const Context& context) const;

 private:
  const Problem& problem_;
  int splits_;
};

}  // namespace nullskip::cuda
