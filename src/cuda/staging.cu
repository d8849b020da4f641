// A thread writes one aligned vector of 16 bytes. Inside a contiguous row, it reads the two aligned vectors that
// straddle its own and shifts them together; at a row's ends, and for other strides, it gathers single values.
//
// Of a feature-major x with aligned columns, a thread instead turns a square of as many tokens as a vector has values.
#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/staging.h"

namespace nullskip::cuda {
namespace {

constexpr std::int64_t kMostBytes = std::int64_t{32} << 20;  // enough tokens for several waves of tiles
constexpr int kThreads = 256;

template <class Bits>
constexpr int kVectorValues = sizeof(uint4) / sizeof(Bits);

NULLSKIP_DEVICE uint4 load_unaligned(const void* from) {
  const int offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % sizeof(uint4));
  const auto* aligned = reinterpret_cast<const uint4*>(static_cast<const std::byte*>(from) - offset);
  const uint4 low = aligned[0];
  const uint4 high = aligned[1];
  u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int distance = 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i + distance < 8; ++i) words[i] = (offset / 4 & distance) != 0 ? words[i + distance] : words[i];
  }
  const auto shifted = [&](int i) { return __funnelshift_r(words[i], words[i + 1], offset % 4 * 8); };
  return {shifted(0), shifted(1), shifted(2), shifted(3)};
}

template <class Bits>
NULLSKIP_DEVICE uint4 gather(const Bits* from, std::int64_t stride, std::int64_t count) {
  constexpr int kWordValues = kVectorValues<Bits> / 4;
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorValues<Bits>; ++i) {
    words[i / kWordValues] |= (i < count ? u32{from[i * stride]} : 0U) << (i % kWordValues * 32 / kWordValues);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    stage_kernel(const __grid_constant__ MatrixView x, uint4* staged, int row_vectors) {
  ptx::start_next_kernel();
  const int vectors = ceil_div(static_cast<int>(x.cols), kVectorValues<Bits>);
  const u32 across = ceil_div<u32>(vectors, blockDim.x);
  const std::int64_t token = blockIdx.x / across * blockDim.y + threadIdx.y;
  const int vector = static_cast<int>(blockIdx.x % across * blockDim.x + threadIdx.x);
  const std::int64_t column = std::int64_t{vector} * kVectorValues<Bits>;
  const auto* from = static_cast<const Bits*>(x.data) + token * x.row_stride + column * x.col_stride;
  const bool inside = x.col_stride == 1 && vector > 0 && column + 2 * kVectorValues<Bits> <= x.cols;
  ptx::wait_for_previous_kernel();
  if (token >= x.rows || vector >= vectors) return;
  staged[token * row_vectors + vector] = inside ? load_unaligned(from) : gather(from, x.col_stride, x.cols - column);
}

// Word `word` of token `token`, from one vector of tokens for each column.
template <class Bits>
NULLSKIP_DEVICE u32 turned_word(const u32 (&columns)[kVectorValues<Bits>][4], int token, int word) {
  constexpr int kWordValues = kVectorValues<Bits> / 4;
  const auto of = [&](int i) { return columns[word * kWordValues + i][token / kWordValues]; };
  const u32 halves = token % 2 == 0 ? 0x5410 : 0x7632;
  if constexpr (sizeof(Bits) == 2) {
    return __byte_perm(of(0), of(1), halves);
  } else {
    const u32 bytes = token % 4 < 2 ? 0x5140 : 0x7362;  // two tokens share this step
    return __byte_perm(__byte_perm(of(0), of(1), bytes), __byte_perm(of(2), of(3), bytes), halves);
  }
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    turn_kernel(const __grid_constant__ MatrixView x, uint4* staged, int row_vectors) {
  constexpr int kSide = kVectorValues<Bits>;
  ptx::start_next_kernel();
  const int vector = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  const std::int64_t token = (std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * kSide;
  const auto* from = static_cast<const Bits*>(x.data) + token + vector * kSide * x.col_stride;
  const int count = static_cast<int>(x.cols) - vector * kSide;
  ptx::wait_for_previous_kernel();
  if (token >= x.rows || count <= 0) return;
  alignas(16) u32 columns[kSide][4];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    *reinterpret_cast<uint4*>(columns[i]) =
        i < count ? *reinterpret_cast<const uint4*>(from + i * x.col_stride) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    staged[(token + i) * row_vectors + vector] = {turned_word<Bits>(columns, i, 0), turned_word<Bits>(columns, i, 1),
                                                  turned_word<Bits>(columns, i, 2), turned_word<Bits>(columns, i, 3)};
  }
}

template <class Bits>
MatrixView copy_rows(const MatrixView& x, std::int64_t row_bytes, const Context& context) {
  const auto vectors = static_cast<u32>(ceil_div<std::int64_t>(x.cols, kVectorValues<Bits>));
  const auto tokens = static_cast<u32>(x.rows);
  const bool dependent = device_info(x.device.index).overlaps_kernels();
  auto* const staged = reinterpret_cast<uint4*>(context.workspace.data());
  const auto row_vectors = static_cast<int>(row_bytes / sizeof(uint4));
  if (has_whole_vectors(transposed(x))) {
    constexpr dim3 kBlock(8, kThreads / 8);  // a warp writes whole lines
    const dim3 grid(ceil_div(tokens / kVectorValues<Bits>, kBlock.y), ceil_div(vectors, kBlock.x));
    launch<turn_kernel<Bits>>({.grid = grid, .block = kBlock, .dependent = dependent}, context, x, staged, row_vectors);
  } else {
    // Lanes follow the direction in which x is contiguous; two vectors side by side fill a 32-byte sector.
    const u32 width = x.col_stride > x.row_stride ? 2 : std::min<u32>(std::bit_ceil(vectors), kThreads / 4);
    const dim3 block(width, kThreads / width);
    const dim3 grid(ceil_div(vectors, block.x) * ceil_div(tokens, block.y));
    launch<stage_kernel<Bits>>({.grid = grid, .block = block, .dependent = dependent}, context, x, staged, row_vectors);
  }
  return {context.workspace.data(), x.dtype, x.rows, x.cols, x.device, row_bytes / size_of(x.dtype)};
}

}  // namespace

std::size_t Staging::bytes() const { return readable_ ? 0 : static_cast<std::size_t>(tokens_per_pass() * row_bytes()); }

Problem some_tokens(Problem problem, std::int64_t first, std::int64_t most) {
  const std::int64_t count = std::min(most, problem.tokens() - first);
  Output& output = problem.output;
  for (MatrixView* view : {&problem.x, &output.residual, &output.x_scale}) *view = rows_of(*view, first, count);
  for (MutableMatrixView* view : {&output.y, &problem.group_scales.y}) *view = rows_of(*view, first, count);
  return problem;
}

double Staging::estimated_us(double (*kernel_us)(const Problem&)) const {
  constexpr double kLatencyUs = 1.5;
  constexpr double kBytesPerUs = 1.4e6;
  if (readable_) return kernel_us(problem_);
  Problem pass = problem_;
  pass.x.rows = tokens_per_pass();
  const auto bytes = static_cast<double>(pass.tokens() * pass.in() * size_of(pass.x.dtype));
  return static_cast<double>(ceil_div(problem_.tokens(), pass.tokens())) *
         (kLatencyUs + bytes / kBytesPerUs + kernel_us(pass));
}

// Rows start on cache lines, so that a box's row is never split over two.
std::int64_t Staging::row_bytes() const {
  return round_up<std::int64_t>(problem_.in() * size_of(problem_.x.dtype), kBoxRowBytes);
}

std::int64_t Staging::tokens_per_pass() const {
  const std::int64_t tokens = problem_.tokens();
  constexpr std::int64_t kMultiple = 16;  // which keeps a feature-major y aligned from pass to pass
  const std::int64_t most = kMostBytes / row_bytes() / kMultiple * kMultiple;
  return tokens <= most ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, most)), kMultiple);
}

Problem Staging::stage(std::int64_t first, const Context& context) const {
  Problem part = some_tokens(problem_, first, tokens_per_pass());
  part.x = size_of(part.x.dtype) == 1 ? copy_rows<std::uint8_t>(part.x, row_bytes(), context)
                                      : copy_rows<std::uint16_t>(part.x, row_bytes(), context);
  return part;
}

}  // namespace nullskip::cuda
