// A level's rows of the kernel table.
#pragma once

#include "core/kernel.h"
#include "cpu/simd/level.h"
#include "cpu/tiling.h"

namespace nullskip::cpu::NULLSKIP_LEVEL {

// Each stands between NULLSKIP_LEVEL_BEGIN and NULLSKIP_LEVEL_END in the file of its name.
extern const TiledKernel kSemiDecode;
extern const TiledKernel kSemiPrefill;
extern const TiledKernel kSemiInt8Prefill;
extern const TiledKernel kBlockDecode;
extern const TiledKernel kBlockPrefill;
extern const TiledKernel kBlockInt8Prefill;
extern const TiledKernel kUnstructuredDecode;
extern const TiledKernel kUnstructuredPrefill;

}  // namespace nullskip::cpu::NULLSKIP_LEVEL
