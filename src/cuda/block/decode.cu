// The rows of the block decode kernel that start while the previous kernel ends.
#include "cuda/block/decode_kernel.cuh"
#include "cuda/block/kernels.h"

namespace nullskip::cuda::block {

using decode::row;
using decode::Shape;

constinit const std::array<Kernel, 4> kDecode{
    row<Shape<16, 8, true>>("block.sm90.decode.16x8"), row<Shape<16, 16, true>>("block.sm90.decode.16x16"),
    row<Shape<16, 32, true>>("block.sm90.decode.16x32"), row<Shape<32, 16, true>>("block.sm90.decode.32x16")};

}  // namespace nullskip::cuda::block
