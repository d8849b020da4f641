// The block of y that some warps compute from one ring, and the types that they multiply.
#pragma once

#include <type_traits>

#include "core/kernel.h"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/mma.cuh"

namespace nullskip::cuda::ampere {

using ptx::kPanelRows;
using ptx::kPanelTokens;

// A tile, and each warp's part of it. A multiprocessor has registers for Resident CTAs.
template <int Features, int Tokens, int WarpFeatures, int WarpTokens, int Resident>
struct Shape {
  static constexpr int kFeatures = Features;
  static constexpr int kTokens = Tokens;
  static constexpr int kWarpFeatures = WarpFeatures;
  static constexpr int kWarpTokens = WarpTokens;
  static constexpr int kResident = Resident;
  static constexpr int kPanels = WarpFeatures / kPanelRows;
  static constexpr int kTokenPanels = WarpTokens / kPanelTokens;
  static constexpr int kWarps = Features / WarpFeatures * (Tokens / WarpTokens);
  static constexpr int kThreads = kWarps * kWarpThreads;

  template <class Sum>
  using Sums = Sum[kPanels][kTokenPanels][4];

  // All within the tile. A tile of one warp may be any of its CTA's.
  static NULLSKIP_DEVICE int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  static NULLSKIP_DEVICE int warp() { return thread() / kWarpThreads; }
  static NULLSKIP_DEVICE int warp_feature() { return warp() % (Features / WarpFeatures) * WarpFeatures; }
  static NULLSKIP_DEVICE int warp_token() { return warp() / (Features / WarpFeatures) * WarpTokens; }

  static NULLSKIP_DEVICE void sync() {
    if constexpr (kWarps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};

// What the tensor cores multiply in, given x's type. Compute capability 8.0 has no instruction for e4m3.
template <class X>
using OperandOf = std::conditional_t<std::is_same_v<X, Float8>, Half, X>;

// Makes operands of registers that hold two codes each, or leaves them alone if they are operands already.
template <class Stored, class Operand, int Count>
NULLSKIP_DEVICE void widen_pairs(u32 (&pairs)[Count]) {
  if constexpr (!std::is_same_v<Stored, Operand>) {
#pragma unroll
    for (u32& pair : pairs) pair = ptx::widen_code_pair<Stored, Operand>(pair);
  }
}

// A pair of types that supports_tensor_cores takes. A kernel branches on it once, around its main loop, so that seven
// loops share one epilogue, which is most of the code.
struct Types {
  DType weight;
  DType x;

  explicit Types(const Problem& problem) : weight(problem.weight.format.dtype), x(problem.x.dtype) {}

  // Calls `body` with a value of the sums' type.
  template <class Body>
  void with_sum(Body body) const {
    return x == DType::int8 ? body(std::int32_t{}) : body(float{});
  }

  // Calls `body` with values of the weight's type and of x's.
  template <class Sum, class Body>
  NULLSKIP_DEVICE void with_operands(Body body) const {
    if constexpr (std::is_same_v<Sum, std::int32_t>) {
      body(std::int8_t{}, std::int8_t{});
    } else if (x == DType::float8_e4m3fn) {
      body(Float8{}, Float8{});
    } else {
      with_16_bit_type(x, [&](auto input) {
        if (weight == x) return body(input, input);
        return weight == DType::int8 ? body(std::int8_t{}, input) : body(Float8{}, input);
      });
    }
  }
};

}  // namespace nullskip::cuda::ampere
