// The two probes of LevelCode.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/simd/level.h"

NULLSKIP_LEVEL_BEGIN
namespace nullskip::cpu::NULLSKIP_LEVEL {

float multiply_add(std::int64_t count);
float read(std::span<const float> values);

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
NULLSKIP_LEVEL_END
