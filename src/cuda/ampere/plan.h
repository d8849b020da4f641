// How an sm80 kernel's tiles fit a GPU, in which order they run, and how long they then take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/kernel.h"
#include "cuda/device.h"
#include "cuda/staging.h"

namespace nullskip::cuda::ampere {

inline constexpr int kFewestSlots = 2;
inline constexpr int kMostSlots = 6;

// Null, or why no sm80 kernel takes the problem in tiles of these sizes.
const char* supports_tiles(const Problem& problem, int features, int tokens);

// x is copied in whole vectors of 16 bytes.
Staging staging(const Problem& problem);
std::size_t staging_bytes(const Problem& problem);

// A CTA takes one tile, and the GPU starts them in order. They go through a group of feature tiles for each token tile
// in turn, so that those which run together cover a compact block of y, and find each other's operands in L2.
struct TileOrder {
  int feature_tiles;
  int token_tiles;
  int group;

  struct Place {
    int feature_tile;
    int token_tile;
  };

  [[nodiscard]] constexpr Place operator[](int index) const {
    const int first = index / (group * token_tiles) * group;
    const int width = feature_tiles - first < group ? feature_tiles - first : group;
    const int within = index - first * token_tiles;
    return {first + within % width, within / width};
  }
};

// What a kernel has to do for a problem.
struct Work {
  int features;  // of a tile
  int tokens;
  int warp_features;
  int warp_tokens;
  int splits = 1;  // how many rings a CTA has, each for a share of the steps
  int most_resident;
  int slot_bytes;
  int mma_columns;
  double steps;         // of a tile, on average
  double weight_bytes;  // of a step
  double launch_us;
  double hopper_margin = 1;  // by how much the estimate must win against Hopper's own kernels
};

class Plan {
 public:
  Plan(const Problem& problem, const Work& work);

  [[nodiscard]] int tiles() const { return feature_tiles_ * token_tiles_; }
  [[nodiscard]] int token_tiles() const { return token_tiles_; }
  [[nodiscard]] int splits() const { return work_.splits; }
  [[nodiscard]] int slots() const { return slots_; }
  [[nodiscard]] int ring_bytes() const { return slots_ * work_.slot_bytes; }
  [[nodiscard]] int shared_bytes() const { return work_.splits * ring_bytes(); }
  [[nodiscard]] TileOrder order() const;
  [[nodiscard]] double estimated_us() const;

  // How many slots fit, if as many CTAs share a multiprocessor as have tiles and registers.
  [[nodiscard]] int room_when_full() const { return room(wanted_resident()); }

  // The other lengths of the ring with which one or more CTAs fill a multiprocessor.
  [[nodiscard]] std::vector<Settings> alternatives() const;

 private:
  [[nodiscard]] int turns() const { return ceil_div(tiles(), device_.multiprocessors); }
  [[nodiscard]] int wanted_resident() const;
  [[nodiscard]] int room(int ctas) const;
  [[nodiscard]] double step_us() const;

  const Problem& problem_;
  const DeviceInfo& device_;
  Work work_;
  int feature_tiles_;
  int token_tiles_;
  int resident_;
  int slots_;
};

// A row of the kernel table, from a kernel's plan and its launcher for an x that it can read.
template <Plan (*MakePlan)(const Problem&), void (*Launch)(const Problem&, const Context&)>
constexpr Kernel row(const char* name, Pattern pattern, const char* (*supports)(const Problem&)) noexcept {
  return {
      .name = name,
      .pattern = pattern,
      .device = DeviceKind::cuda,
      .supports = supports,
      .workspace_bytes = staging_bytes,
      .estimated_us =
          [](const Problem& problem) {
            return staging(problem).estimated_us([](const Problem& pass) { return MakePlan(pass).estimated_us(); });
          },
      .launch = [](const Problem& problem, const Context& context) { staging(problem).for_each_pass(context, Launch); },
      .alternatives = [](const Problem& problem) { return MakePlan(problem).alternatives(); }};
}

}  // namespace nullskip::cuda::ampere
