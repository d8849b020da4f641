// Keeps every x on the tensor cores. The copy engine masks ragged edges itself, but needs aligned, contiguous rows;
// any other x is first copied to the workspace, a bounded number of tokens at a time. A copy's rows are filled with
// zeros up to a multiple of 16 bytes.
#pragma once

#include <cstddef>

#include "core/kernel.h"
#include "cuda/tensor_map.h"

namespace nullskip::cuda {

// The problem for up to `most` tokens, from `first` on. x has no group scales.
Problem some_tokens(Problem problem, std::int64_t first, std::int64_t most);

class Staging {
 public:
  // `readable` says whether the kernel can read x where it lies.
  Staging(const Problem& problem, bool readable) : problem_(problem), readable_(readable) {}
  explicit Staging(const Problem& problem) : Staging(problem, is_mappable(problem.x)) {}

  // It uses this much of the workspace's start.
  [[nodiscard]] std::size_t bytes() const;

  // The time of a kernel, given its estimate for an x that it can read, with any staging added.
  [[nodiscard]] double estimated_us(double (*kernel_us)(const Problem&)) const;

  // Calls launch(part, context) on problems that together make up the whole, each with an x that can be read.
  template <class Launch>
  void for_each_pass(const Context& context, Launch launch) const {
    if (readable_) return launch(problem_, context);
    const std::int64_t tokens = tokens_per_pass();
    for (std::int64_t first = 0; first < problem_.tokens(); first += tokens) launch(stage(first, context), context);
  }

 private:
  [[nodiscard]] std::int64_t row_bytes() const;
  [[nodiscard]] std::int64_t tokens_per_pass() const;
  [[nodiscard]] Problem stage(std::int64_t first, const Context& context) const;

  const Problem& problem_;
  bool readable_;
};

}  // namespace nullskip::cuda
