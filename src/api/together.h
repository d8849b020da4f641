// A few products that do not depend on one another, such as the layers that share an input, in as few launches as their
// kernels allow. Each is a plain product or a double one. All have the same device and the same number of tokens.
//
// Tuning times a layer alone, which says little about a shared launch. So products that share one ignore it.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "api/launcher.h"

namespace nullskip {

// A checked double product. first's y is second's x, and has no memory yet.
struct Factors {
  Problem first;
  Problem second;
};

class Together {
 public:
  explicit Together(Dispatcher& dispatcher = main_dispatcher()) : dispatcher_(&dispatcher) {}

  // Both plan a checked product. There is room for kMostTogether.
  void add(const Problem& checked);
  void add(const Factors& checked);

  // Of the product that was added last: its only factor or its first, and its second.
  [[nodiscard]] const char* first_kernel() const { return firsts_.last_kernel(); }
  [[nodiscard]] const char* second_kernel() const { return seconds_.last_kernel(); }

  [[nodiscard]] std::size_t workspace_bytes() const { return intermediate_bytes_ + kernel_bytes_; }
  void run(const Context& context);

 private:
  // Problems that may share launches.
  struct Round {
    std::array<Problem, kMostTogether> problems;
    std::array<Launcher, kMostTogether> launchers;
    std::size_t count = 0;

    [[nodiscard]] const char* last_kernel() const { return launchers[count - 1].plan().kernel; }
    [[nodiscard]] bool joins_previous(std::size_t index) const;
    [[nodiscard]] std::size_t sharing(std::size_t first) const;
    void launch(const Context& context) const;
  };

  void plan(Round& round, const Problem& checked);
  [[nodiscard]] const MutableMatrixView& result(std::size_t product) const;
  void check_memory(const Context& context) const;

  Dispatcher* dispatcher_;
  Round firsts_;
  Round seconds_;
  std::array<std::optional<std::size_t>, kMostTogether> second_of_;  // each product's place in seconds_
  std::size_t intermediate_bytes_ = 0;
  std::size_t kernel_bytes_ = 0;
};

}  // namespace nullskip
