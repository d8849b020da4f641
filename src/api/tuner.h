// Tunes one layer for one token count. Each factor's kernels race by themselves, and then whole calls are timed afresh.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/kernel_table.h"
#include "api/rig.h"
#include "api/together.h"

namespace nullskip {

// A plain call, with no epilogue.
struct Workload {
  WeightView weight;
  std::optional<WeightView> second;  // of a double, whose first factor is `weight`
  std::int32_t shift;
  DType dtype;  // of x and y
  std::int64_t tokens;
};

// What the caller lends.
struct Means {
  Context context;
  Allocator allocator = allocate_buffer;
  DenseProduct dense = nullptr;        // to the kernels, as in its own calls
  DenseProduct dense_rival = nullptr;  // to be timed beside them
};

class Tuner {
 public:
  using Trials = std::vector<std::vector<Trial>>;  // for each factor

  struct Search {
    Trials trials;
    bool saved = true;  // false if a result holds only in this process
  };

  struct Times {
    std::vector<const char*> kernels;  // for each factor
    double us;
    double untuned_us;
    std::optional<double> dense_us;  // nothing without a rival, or if the dense weight does not fit
  };

  Tuner(const Workload& workload, const Means& means, Dispatcher& dispatcher = main_dispatcher());

  // Workloads of one key share their result.
  [[nodiscard]] std::string key() const;

  // Races the kernels and keeps the winners. While a kernel is forced, there is nothing to find.
  [[nodiscard]] Search search() const;

  // Times all entrants, and keeps nothing.
  [[nodiscard]] Trials survey(double hopeless) const;

  // Of the call as it would run now.
  [[nodiscard]] Times times() const;

 private:
  using Contest = std::vector<Trial> (*)(std::span<const Trial>, Track&);

  [[nodiscard]] Device device() const { return workload_.weight.device; }
  [[nodiscard]] std::vector<Problem> checked(const Workload& workload, const MatrixView& x,
                                             const MutableMatrixView& y) const;
  [[nodiscard]] std::vector<Trial> hold(Contest contest, const Problem& problem, double hopeless) const;
  [[nodiscard]] std::optional<std::size_t> add_dense_lane(Rig& rig, const MatrixView& x, const MutableMatrixView& y,
                                                          double estimated_us) const;

  Workload workload_;
  Means means_;
  Dispatcher& dispatcher_;
  MutableMatrixView x_;  // neither has memory
  MutableMatrixView y_;
  std::vector<Problem> problems_;  // each factor's, as its kernel sees it
};

}  // namespace nullskip
