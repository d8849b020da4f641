// The steps of each conversion of a weight in blocks. Sweeps handle the values on their device, and the host the index.
// The callers have checked the arguments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "api/runner.h"
#include "formats/block.h"
#include "formats/block_survey.h"

namespace nullskip::block {

// What `survey` needs on a GPU.
std::size_t survey_workspace_bytes(std::int64_t out, std::int64_t in, BlockShape block);

Tally survey(const Runner& run, const MatrixView& dense, BlockShape block, Measure measure);

void pack(const Runner& run, const DenseSource& source, const MutableWeightView& to);

void unpack(const Runner& run, const WeightView& weight, const MutableMatrixView& dense);

// Refuses a weight that is malformed, or whose values `dtype` cannot hold.
void validate(const Runner& run, const char* operation, const WeightView& weight, DType dtype);

// It checks no values, so they must be validated before they are quantized.
void repack(const Runner& run, const char* operation, const WeightView& from, const MutableWeightView& to);

}  // namespace nullskip::block
