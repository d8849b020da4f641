// The rows of the block decode kernel for every GPU.
#include "cuda/block/decode_kernel.cuh"
#include "cuda/block/kernels.h"

namespace nullskip::cuda::block {

using decode::row;
using decode::Shape;

constinit const std::array<Kernel, 3> kSm80Decode{row<Shape<16, 8, false>>("block.sm80.decode.16x8"),
                                                  row<Shape<16, 32, false>>("block.sm80.decode.16x32"),
                                                  row<Shape<32, 32, false>>("block.sm80.decode.32x32")};

}  // namespace nullskip::cuda::block
