// What the tuner times calls with, on any device: memory that lasts as long as the rig, random operands, and a clock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "api/runner.h"
#include "core/race.h"
#include "cuda/stopwatch.h"

namespace nullskip {

// Throws an Error of Status::out_of_memory if there is none.
using Allocator = std::shared_ptr<void> (*)(Device device, std::size_t bytes);

std::shared_ptr<void> allocate_buffer(Device device, std::size_t bytes);

// How a sample is taken: so many calls back to back, which go through so many copies of the weight.
struct Rotation {
  Rotation(std::int64_t tokens, std::size_t weight_bytes, double estimated_us);

  int copies;
  int calls;
};

class Rig final : public Clock {
 public:
  // Launches the call of this number within a sample.
  using Call = std::function<void(int number, const Context& context)>;

  Rig(Device device, const Context& context, Allocator allocator);

  [[nodiscard]] const Runner& runner() const { return run_; }
  [[nodiscard]] const Context& context() const { return context_; }
  void reserve_workspace(std::size_t bytes);

  // Both have the type, shape and strides of `like`, and the same values on each run.
  MutableMatrixView zeros(const MatrixView& like);
  MutableMatrixView normal(const MatrixView& like, float mean, float deviation);

  // `data` and its copies: `count` in all, or fewer if memory is short.
  std::vector<const void*> copies(const void* data, std::size_t bytes, int count);

  // Gives the lane of a sample of `calls` calls. Allocate nothing afterwards: a graph may hold scratch memory that a
  // dense product has already given back to the allocator.
  std::size_t add_lane(int calls, Call call);
  std::vector<double> lap(std::span<const std::size_t> lanes) override;
  [[nodiscard]] int calls(std::size_t lane) const override { return lanes_[lane].calls; }

 private:
  struct Lane {
    int calls;
    Call call;
    cuda::Graph graph;

    void launch(const Context& context) const {
      for (int number = 0; number < calls; ++number) call(number, context);
    }
  };

  std::byte* allocate(std::size_t bytes);

  Device device_;
  Context context_;
  Allocator allocator_;
  Runner run_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Lane> lanes_;
};

}  // namespace nullskip
