// The product in the middle of a gated MLP.
#pragma once

#include <cstdint>

#include "core/scalar.h"

namespace nullskip {

// values[i] *= gates[i]. Both are contiguous, have one float type, and start on 16 bytes. There is at least one.
struct Gate {
  void* values;
  const void* gates;
  DType dtype;
  std::int64_t count;
  Device device;
};

template <class T>
NULLSKIP_HOST_DEVICE T gated(T value, T gate) {
  return from_float<T>(to_float(value) * to_float(gate));
}

}  // namespace nullskip
