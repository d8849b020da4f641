// A problem, and a row of the kernel table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/epilogue.h"
#include "core/quantize.h"
#include "nullskip/weight.h"

namespace nullskip {

// Between two int8 layers, the activations have a scale for each token and kScaleGroup features, which the first
// layer's epilogue can find by itself. Both are float32 [tokens, groups], with a group's tokens side by side and
// starting on 16 bytes. An absent one has null data.
struct GroupScales {
  MatrixView x = {};         // each group's int32 sum is scaled, and these are added in float32
  MutableMatrixView y = {};  // written along with an int8 y, in place of its one scale

  [[nodiscard]] bool any() const { return x.data != nullptr || y.data != nullptr; }
};

// The caller's own dense product on a GPU: y = factor * (x @ weightᵀ) + bias, on the call's stream. All four have one
// float type and contiguous rows. An absent bias has null data.
using DenseProduct = void (*)(const MatrixView& x, const MatrixView& weight, const MatrixView& bias, float factor,
                              const MutableMatrixView& y);

// What the tuner may vary of a kernel. A zero leaves the choice to the kernel. Settings are saved for a range of token
// counts, so a kernel takes any values, and uses the nearest that it can.
struct Settings {
  std::int32_t stages = 0;  // of its pipeline
  std::int32_t splits = 0;  // of the inputs

  bool operator==(const Settings&) const = default;
};

// A call that has passed every check. An 8-bit x has the weight's type, and an int32 y an int8 x. Otherwise the
// types of x, the weight and y are independent. An x that the weight wants quantized has been.
struct Problem {
  MatrixView x;
  WeightView weight;
  Output output;
  int threads;  // for CPU kernels; at least 1
  GroupScales group_scales = {};
  DenseProduct dense = nullptr;  // if the caller has one
  Settings settings = {};

  [[nodiscard]] std::int64_t tokens() const { return x.rows; }
  [[nodiscard]] std::int64_t out() const { return weight.format.out; }
  [[nodiscard]] std::int64_t in() const { return weight.format.in; }
  [[nodiscard]] Device device() const { return weight.device; }
};

inline constexpr std::size_t kMostTogether = 3;

// The planner asks `supports` only about problems of the row's pattern and device, and uses the other three only
// where it agreed. Any size may be zero, but `launch` sees at least one token and one output.
struct Kernel {
  const char* name;
  Pattern pattern;
  DeviceKind device;
  const char* (*supports)(const Problem&);  // null, or the reason for refusing
  std::size_t (*workspace_bytes)(const Problem&);
  double (*estimated_us)(const Problem&);
  void (*launch)(const Problem&, const Context&);  // itself never allocates, synchronizes or tunes
  bool takes_group_scales = false;
  bool takes_sum_factor = false;
  // If not null, one launch for up to kMostTogether problems that it supports, none of which reads another's output.
  // They agree in their tokens and in the types of x and of the weight. It gets the largest of their workspaces.
  void (*launch_together)(std::span<const Problem>, const Context&) = nullptr;
  // If not null, the settings that are worth timing beside the kernel's own choice. A shared launch follows its first
  // problem's.
  std::vector<Settings> (*alternatives)(const Problem&) = nullptr;
};

inline const char* supports_all(const Problem& /*problem*/) { return nullptr; }
inline std::size_t no_workspace(const Problem& /*problem*/) { return 0; }

}  // namespace nullskip
