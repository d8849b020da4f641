// x on its way into a slot, which starts with 128 bytes of each token.
//
// Vector v of a token's row lies at v ^ token % 8. So neither the eight vectors of a row, which are written together,
// nor one vector of eight rows, which ldmatrix reads together, share a bank.
#pragma once

#include "cuda/ampere/shape.cuh"
#include "cuda/ptx/global.cuh"

namespace nullskip::cuda::ampere {

inline constexpr int kVectorBytes = 16;
inline constexpr int kRowVectors = 8;
inline constexpr int kRowBytes = kRowVectors * kVectorBytes;
inline constexpr int kTokenPanelBytes = kPanelTokens * kRowBytes;

// Where a vector lies in a slot. `offset ^ n * kVectorBytes` is the place of its row's vector `vector ^ n`.
NULLSKIP_DEVICE u32 x_offset(int token, int vector) {
  return token * kRowBytes + (vector ^ token % kRowVectors) * kVectorBytes;
}

// An x whose rows are aligned, and are whole vectors or end in zeros (staging in plan.h).
struct XRows {
  const std::byte* data;
  std::int64_t pitch;
  int tokens;
  int row_bytes;

  explicit XRows(const MatrixView& x)
      : data(static_cast<const std::byte*>(x.data)),
        pitch(x.row_stride * static_cast<std::int64_t>(size_of(x.dtype))),
        tokens(static_cast<int>(x.rows)),
        row_bytes(static_cast<int>(x.cols * size_of(x.dtype))) {}
};

// A thread copies the same vector of each of its rows.
template <class Shape>
class XLoader {
 public:
  NULLSKIP_DEVICE XLoader(const XRows& x, int first_token)
      : x_(x), from_(x.data + (first_token + row()) * x.pitch), tokens_(x.tokens - first_token - row()) {}

  static NULLSKIP_DEVICE int vector() { return Shape::thread() % kRowVectors; }

  // From `offset` bytes into x's rows. Whatever is not `wanted`, or lies outside x, becomes zeros and is not read.
  NULLSKIP_DEVICE void load(u32 slot, int offset, bool wanted) const {
    const int tokens = wanted && offset < x_.row_bytes ? tokens_ : 0;
    const std::byte* from = from_ + offset;
#pragma unroll
    for (int token = 0; token < Shape::kTokens; token += kPassTokens, from += kPassTokens * x_.pitch) {
      const u32 to = x_offset(row(), vector()) ^ token % kRowVectors * kVectorBytes;
      ptx::copy_vector(slot + to + token * kRowBytes, from, token < tokens);
    }
  }

 private:
  static constexpr int kPassTokens = Shape::kThreads / kRowVectors;

  static NULLSKIP_DEVICE int row() { return Shape::thread() / kRowVectors; }

  const XRows& x_;
  const std::byte* from_;
  int tokens_;  // from this thread's first on
};

}  // namespace nullskip::cuda::ampere
