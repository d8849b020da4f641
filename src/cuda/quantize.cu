// Quantizes x in one pass: the threads of a token hold it in registers while they agree on its largest magnitude.
// A token that is unaligned, strided or too wide for that is read twice, a value at a time.
#include <algorithm>
#include <bit>

#include "core/quantize.h"
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/codes.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tensor_map.h"

namespace nullskip::cuda {
namespace {

constexpr int kMostThreads = 512;
constexpr int kFewestThreads = 128;
constexpr int kHeldVectors = 8;

struct Arguments {
  MatrixView x;
  MutableMatrixView codes;
  MutableMatrixView scales;
};

template <class T>
struct alignas(16) Vector {
  static constexpr int kValues = 16 / sizeof(T);

  T values[kValues];
};

// blockDim.x threads, in whole warps, share a token. Each of them must call this.
NULLSKIP_DEVICE Quantizer agree(const Arguments& args, std::int64_t token, u32 largest) {
  extern __shared__ __align__(16) std::byte memory[];
  largest = __reduce_max_sync(~0U, largest);
  if (const u32 warps = blockDim.x / kWarpThreads; warps > 1) {
    u32* of_warps = reinterpret_cast<u32*>(memory) + threadIdx.y * warps;
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpThreads] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0U, of_warps[lane_index() & (warps - 1)]);
  }
  const Quantizer quantizer(largest, args.codes.dtype);
  if (threadIdx.x == 0 && token < args.x.rows) {
    static_cast<float*>(args.scales.data)[token * args.scales.col_stride] = quantizer.scale();
  }
  return quantizer;
}

template <class T, class Code>
NULLSKIP_DEVICE void quantize_held(const Arguments& args, std::int64_t token) {
  constexpr int kValues = Vector<T>::kValues;
  struct alignas(kValues) Codes {
    u32 words[kValues / 4];
  };
  const u32 vectors = token < args.x.rows ? static_cast<u32>(args.x.cols) / kValues : 0;
  const auto* from = reinterpret_cast<const uint4*>(static_cast<const T*>(args.x.data) + token * args.x.row_stride);
  auto* to = reinterpret_cast<Codes*>(static_cast<std::int8_t*>(args.codes.data) + token * args.codes.row_stride);

  uint4 held[kHeldVectors] = {};
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) {
    if (const u32 vector = threadIdx.x + i * blockDim.x; vector < vectors) held[i] = from[vector];
  }
  // As integers, the magnitudes of two 16-bit values compare in one instruction.
  u32 largest = 0;
#pragma unroll
  for (const uint4& vector : held) {
    for (const u32 word : {vector.x, vector.y, vector.z, vector.w}) {
      largest = sizeof(T) == 2 ? __vmaxu2(largest, word & 0x7FFF7FFFU) : max(largest, word & 0x7FFFFFFFU);
    }
  }
  if constexpr (sizeof(T) == 2) {
    largest = magnitude_bits(to_float(T{static_cast<std::uint16_t>(max(largest >> 16, largest & 0xFFFFU))}));
  }

  const float factor = agree(args, token, largest).factor();
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) {
    const u32 vector = threadIdx.x + i * blockDim.x;
    if (vector >= vectors) break;
    const auto scaled = [factor, all = std::bit_cast<Vector<T>>(held[i])](int j) {
      return to_float(all.values[j]) * factor;
    };
    Codes codes;
#pragma unroll
    for (int j = 0; j < kValues; j += 4) {
      codes.words[j / 4] =
          ptx::round_codes<Code>(scaled(j), scaled(j + 1), ptx::round_codes<Code>(scaled(j + 2), scaled(j + 3)));
    }
    to[vector] = codes;
  }
}

template <class T, class Code>
NULLSKIP_DEVICE void quantize_singles(const Arguments& args, std::int64_t token) {
  const MatrixView& x = args.x;
  const std::int64_t columns = token < x.rows ? x.cols : 0;
  const auto value = [&](std::int64_t column) {
    return to_float(static_cast<const T*>(x.data)[token * x.row_stride + column * x.col_stride]);
  };
  u32 largest = 0;
  for (std::int64_t column = threadIdx.x; column < columns; column += blockDim.x) {
    largest = max(largest, magnitude_bits(value(column)));
  }
  const float factor = agree(args, token, largest).factor();
  auto* to = static_cast<Code*>(args.codes.data) + token * args.codes.row_stride;
  for (std::int64_t column = threadIdx.x; column < columns; column += blockDim.x) {
    to[column * args.codes.col_stride] = from_float<Code>(value(column) * factor);
  }
}

template <class T, class Code, bool Held>
__global__ void __launch_bounds__(kMostThreads, 2) quantize_kernel(const __grid_constant__ Arguments args) {
  ptx::start_next_kernel();
  const std::int64_t token = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  ptx::wait_for_previous_kernel();
  if constexpr (Held) {
    quantize_held<T, Code>(args, token);
  } else {
    quantize_singles<T, Code>(args, token);
  }
}

}  // namespace

void quantize(const MatrixView& x, const MutableMatrixView& codes, const MutableMatrixView& scales,
              const Context& context) {
  const std::int64_t values = 16 / size_of(x.dtype);
  const std::int64_t threads = ceil_div(x.cols, values * kHeldVectors);
  const std::int64_t edges = x.cols | codes.row_stride | reinterpret_cast<std::intptr_t>(codes.data);
  const bool held = threads <= kMostThreads && is_mappable(x) && codes.col_stride == 1 && edges % values == 0;
  const auto across = std::bit_ceil(static_cast<u32>(std::clamp<std::int64_t>(threads, kWarpThreads, kMostThreads)));
  const dim3 block(across, ceil_div<u32>(kFewestThreads, across));
  const LaunchShape shape{.grid = dim3(ceil_div<std::int64_t>(x.rows, block.y)),
                          .block = block,
                          .shared_bytes = kMostThreads / kWarpThreads * sizeof(u32),
                          .dependent = device_info(x.device.index).overlaps_kernels()};
  with_float_type(x.dtype, [&]<class T>(T /*type*/) {
    with_code_type(codes.dtype, [&]<class Code>(Code /*type*/) {
      if (held) return launch<quantize_kernel<T, Code, true>>(shape, context, Arguments{x, codes, scales});
      launch<quantize_kernel<T, Code, false>>(shape, context, Arguments{x, codes, scales});
    });
  });
}

}  // namespace nullskip::cuda
