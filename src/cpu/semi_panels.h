// The 2:4 kernels' view of a weight in Layout::cpu.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "formats/semi_layout.h"

namespace nullskip::cpu {

inline constexpr int kPanelStripValues = semi::kStripSlots * semi::kPanelRows;

// Sixteen rows of a weight, from some strip on.
template <class T>
struct Panel {
  const T* values;              // [strip][8 slots][16 rows]
  const std::uint16_t* places;  // [strip][16 rows]
};

template <class T>
class Panels {
 public:
  explicit Panels(const WeightView& weight)
      : geometry_({Pattern::semi, Layout::cpu, weight.format.dtype, weight.format.out, weight.format.in}),
        data_(static_cast<const std::byte*>(weight.data)) {}

  // A row past the weight's end gives the last panel, so a kernel may take several at once and drop the extra sums.
  [[nodiscard]] Panel<T> at(std::int64_t row, std::int64_t column) const {
    const std::int64_t last = geometry_.rows() - semi::kPanelRows;
    const semi::StripAddress address = geometry_.locate(row < last ? row : last, column / semi::kStripColumns);
    return {reinterpret_cast<const T*>(data_ + address.values),
            reinterpret_cast<const std::uint16_t*>(data_ + address.places)};
  }

 private:
  semi::Geometry geometry_;
  const std::byte* data_;
};

}  // namespace nullskip::cpu
