// The 2:4 format's three layouts.
//
// All are made of strips. A strip is 16 columns of one row: four groups of four, with two slots a group. It holds
// 8 values, and 16 bits of places: bits 2s and 2s + 1 give the column, within its group, of slot s. A group's two
// places ascend, as sparse tensor cores demand. A slot with no non-zero, and all padding, holds +0.
//
// A layout says only where a strip lies, so packing, unpacking and validating are written once for all of them.
// In each, an 8-bit weight ends with a float32 scale for each of its `out` rows, which start on 16 bytes.
#pragma once

#include <cstdint>

#include "core/scalar.h"
#include "nullskip/weight.h"

namespace nullskip::semi {

inline constexpr int kGroupColumns = 4;
inline constexpr int kStripColumns = 16;
inline constexpr int kStripSlots = 8;
inline constexpr int kPlacesBytes = 2;

// Byte offsets into a packed weight.
struct StripAddress {
  std::int64_t values;
  std::int64_t slot_stride;
  std::int64_t places;
};

// Layout::cuda. Tiles of 64 x 64 weights, in row-major order; one bulk copy loads a tile, ready for wgmma.sp.
// Its values are unswizzled core matrices of 8 rows x 16 bytes, and its places one metadata word for each thread of a
// warpgroup, or of the four warps that would take it by mma.sp.
//   values: [2 halves of 32 columns][8 groups of 8 rows][2 strips][8 rows][8 slots]
//   places: [4 warps][8 rows][4 strips][row, row + 8]
// In 8 bits a row has an even number of tiles, and they are
//   values: [8 groups of 8 rows][2 halves of 32 columns][8 rows][2 strips][8 slots]
//   places: [4 warps][8 rows][2 halves of 32 columns][row, row + 8][2 strips]
inline constexpr int kTileRows = 64;
inline constexpr int kTileColumns = 64;
inline constexpr int kTileStrips = kTileRows * kTileColumns / kStripColumns;

// Layout::cpu. Panels of 16 rows, so that a vector's lanes are outputs.
//   values: [panel][strip][8 slots][16 rows], and after all of them
//   places: [panel][strip][16 rows]
inline constexpr int kPanelRows = 16;

// Layout::portable. values: [row][strip][8 slots], and after all of them places: [row][strip]. Little-endian.

class Geometry {
 public:
  constexpr explicit Geometry(const Format& format)
      : layout_(format.layout),
        value_bytes_(size_of(format.dtype)),
        scales_(value_bytes_ == 1 ? format.out : 0),
        rows_(round_up(format.out, row_multiple(format.layout))),
        strips_(round_up(format.in, column_multiple(format)) / kStripColumns) {}

  // Both include the padding.
  [[nodiscard]] constexpr std::int64_t rows() const { return rows_; }
  [[nodiscard]] constexpr std::int64_t strips() const { return strips_; }

  [[nodiscard]] constexpr std::int64_t scales() const { return scales_; }  // how many
  [[nodiscard]] constexpr std::int64_t scales_at() const { return round_up<std::int64_t>(strips_end(), 16); }
  [[nodiscard]] constexpr std::int64_t strips_end() const { return rows_ * strips_ * (strip_bytes() + kPlacesBytes); }
  [[nodiscard]] constexpr std::int64_t bytes() const { return scales_ == 0 ? strips_end() : scales_at() + 4 * scales_; }

  [[nodiscard]] constexpr StripAddress locate(std::int64_t row, std::int64_t strip) const {
    if (layout_ == Layout::cuda) return locate_in_tile(row, strip);
    const std::int64_t places = rows_ * strips_ * strip_bytes();
    if (layout_ == Layout::cpu) {
      const std::int64_t first = (row / kPanelRows * strips_ + strip) * kPanelRows;
      const std::int64_t lane = row % kPanelRows;
      return {first * strip_bytes() + lane * value_bytes_, kPanelRows * value_bytes_,
              places + (first + lane) * kPlacesBytes};
    }
    const std::int64_t index = row * strips_ + strip;
    return {index * strip_bytes(), value_bytes_, places + index * kPlacesBytes};
  }

 private:
  static constexpr std::int64_t row_multiple(Layout layout) {
    if (layout == Layout::cuda) return kTileRows;
    return layout == Layout::cpu ? kPanelRows : 1;
  }

  static constexpr std::int64_t column_multiple(const Format& format) {
    if (format.layout != Layout::cuda) return kStripColumns;
    return size_of(format.dtype) == 1 ? 2 * kTileColumns : kTileColumns;
  }

  [[nodiscard]] constexpr std::int64_t strip_bytes() const { return kStripSlots * value_bytes_; }

  [[nodiscard]] constexpr StripAddress locate_in_tile(std::int64_t row, std::int64_t strip) const {
    const std::int64_t tile =
        ((row >> 6) * (strips_ >> 2) + (strip >> 2)) * kTileStrips * (strip_bytes() + kPlacesBytes);
    const int r = static_cast<int>(row & 63);
    const int s = static_cast<int>(strip & 3);
    const bool codes = value_bytes_ == 1;
    const int values =
        codes ? r / 8 * 32 + s / 2 * 16 + r % 8 * 2 + s % 2 : s / 2 * 128 + r / 8 * 16 + s % 2 * 8 + r % 8;
    const int places = r / 16 * 64 + r % 8 * 8 + (codes ? s / 2 * 4 + r / 8 % 2 * 2 + s % 2 : s * 2 + r / 8 % 2);
    return {tile + values * strip_bytes(), value_bytes_,
            tile + kTileStrips * strip_bytes() + std::int64_t{places} * kPlacesBytes};
  }

  Layout layout_;
  std::int64_t value_bytes_;
  std::int64_t scales_;
  std::int64_t rows_;
  std::int64_t strips_;
};

}  // namespace nullskip::semi
