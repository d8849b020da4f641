// 8-bit quantization, of whole tokens and within the epilogue.
#pragma once

#include <cstdint>

#include "core/quantize.h"
#include "cpu/simd/level.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

// Both take one row of floats, and fill one row of codes. The first finds its own scale, and returns that.
float quantize_row(const MatrixView& values, const MutableMatrixView& codes);
void write_codes(const MatrixView& values, float factor, const MutableMatrixView& codes);

float quantize_token(const MatrixView& x, const MutableMatrixView& codes, std::int64_t token);

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
