// All of a problem that a kernel's `supports` and `estimated_us` may depend on. Of an address, that is its alignment.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/kernel.h"

namespace nullskip {

class Signature {
 public:
  explicit Signature(const Problem& problem)
      : format_(problem.weight.format),
        device_(problem.device()),
        tokens_(problem.tokens()),
        threads_(problem.threads),
        activation_(problem.output.activation),
        has_dense_(problem.dense != nullptr),
        has_sum_factor_(problem.output.sum_factor != 1),
        has_y_factor_(problem.output.y_factor != 1),
        in_place_(problem.output.residual.data == problem.output.y.data),
        operands_{of(problem.x),
                  of(problem.output.y),
                  of(problem.output.bias),
                  of(problem.output.residual),
                  of(problem.output.x_scale),
                  of(problem.group_scales.x),
                  of(problem.group_scales.y)} {}

  bool operator==(const Signature&) const = default;

  // Of what usually differs between the calls of a program.
  struct Hash {
    std::size_t operator()(const Signature& signature) const {
      const Format& format = signature.format_;
      std::size_t hash = 0;
      for (const std::int64_t part : {signature.tokens_, format.out, format.in, format.blocks + format.entries,
                                      signature.operands_[0].row_stride, signature.operands_[0].col_stride}) {
        hash = (hash + static_cast<std::size_t>(part)) * 0x9E3779B97F4A7C15U;
      }
      return hash;
    }
  };

 private:
  struct Operand {
    std::int64_t row_stride;
    std::int64_t col_stride;
    DType dtype;
    std::uint32_t alignment;  // up to 16 bytes, or 0 for an absent operand

    bool operator==(const Operand&) const = default;
  };

  static Operand of(const MatrixView& view) {
    if (view.data == nullptr) return {0, 0, view.dtype, 0};
    const auto address = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(view.data)) | 16U;
    return {view.row_stride, view.col_stride, view.dtype, address & -address};
  }

  Format format_;
  Device device_;
  std::int64_t tokens_;
  int threads_;
  Activation activation_;
  bool has_dense_;
  bool has_sum_factor_;
  bool has_y_factor_;
  bool in_place_;
  std::array<Operand, 7> operands_;
};

}  // namespace nullskip
