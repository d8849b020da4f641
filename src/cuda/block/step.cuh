// What the block prefill kernel's loader and consumers agree on.
//
// A step is 128 bytes of each token, and exists only if one of the tile's rows of cells stores a strip in it. It holds
// x, then x's group scales if it has any, and then those cells, row by row.
#pragma once

#include "cuda/block/tile_queue.cuh"
#include "cuda/tensor_map.h"

namespace nullskip::cuda::block {

inline constexpr int kPartXBytes = kPartSide * kBoxRowBytes;
inline constexpr int kSliceBytes = 32;  // of a token, in one wgmma
inline constexpr int kStepGroups = kBoxRowBytes / kScaleGroup;

// How three warpgroups share out a tile's parts.
enum class Split : std::uint8_t {
  tokens,  // each takes 64 tokens of every band, which loads the fewest bytes
  bands,   // each takes every token of one band, which needs a quarter of the branches
};

// Whether the tensor cores' sums are added to float32 ones as they go: int32 ones, each times its group's scale, or the
// narrow sums of e4m3.
inline bool promotes(const Problem& problem) {
  return problem.group_scales.x.data != nullptr ||
         (problem.x.dtype == DType::float8_e4m3fn && !problem.weight.format.fast_accum);
}

struct TileShape {
  int parts;  // of a warpgroup
  int bands;
  int tokens;

  // One part's registers go to the sums that wait to be promoted.
  constexpr TileShape(Split split, bool promoted)
      : parts(promoted ? kTileBands - 1 : kTileBands),
        bands(split == Split::bands ? kConsumerGroups : parts),
        tokens(kPartSide * (split == Split::bands ? parts : kConsumerGroups)) {}
};

// What a kernel is compiled for.
template <class T, int Height, Split How, bool Promoted>
struct Product {
  using Value = T;
  static constexpr int kHeight = Height;
  static constexpr bool kByBands = How == Split::bands;
  static constexpr bool kPromoted = Promoted;
  static constexpr bool kGroupScaled = Promoted && std::is_same_v<T, std::int8_t>;
  static constexpr int kParts = TileShape(How, Promoted).parts;
  static constexpr int kBands = TileShape(How, Promoted).bands;
  static constexpr int kTokens = TileShape(How, Promoted).tokens;
  static constexpr int kBandCellRows = kBandRows / Height;
  static constexpr int kCellBytes = sizeof(T) * Height * kStripColumns;
  static constexpr int kStepColumns = kBoxRowBytes / sizeof(T);
  static constexpr int kStepStrips = kStepColumns / kStripColumns;
  static constexpr int kScaleBytes = kGroupScaled ? sizeof(float) * kStepGroups * kTokens : 0;
  using Sums = std::conditional_t<Promoted, float, SumOf<T>>[kParts * kPartSums];
};

struct StepX {
  CUtensorMap map;        // of the transpose, if x is feature-major
  CUtensorMap scale_map;  // of the transposed group scales
  int bytes;              // that its boxes hold
  int room;               // that it takes in the ring
  bool feature_major;
};

// The fields of a step's note in the ring.
struct Note {
  static constexpr int kStrips = 0;  // a byte for each row of cells, with a bit for each strip that it stores
  static constexpr int kData = 16;   // the step's address, plus 1 on a tile's last step
  static constexpr int kCells = 20;  // the address of the cells of each of the first three bands
};

}  // namespace nullskip::cuda::block
