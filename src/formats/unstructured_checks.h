// The sweeps that look for faults in an unstructured weight, or in what is to become one. The host has checked the
// starts and shares, so each stays within bounds whatever the other bytes are.
#pragma once

#include <cstdint>

#include "core/quantize.h"
#include "formats/faults.h"
#include "formats/unstructured_io.h"

namespace nullskip::unstructured {

// Fault codes, beside those of faults.h. Each has a row and no column.
inline constexpr int kOutside = 4;
inline constexpr int kUnordered = 5;
inline constexpr int kBadEnd = 6;
inline constexpr int kDirtyPadding = 7;
inline constexpr int kBadRun = 8;
inline constexpr int kDirtyShare = 9;  // its row is a share

// `format` has the type that the values were meant to take.
[[noreturn]] void report(const char* operation, Fault fault, const Format& format);

// Finds what a weight of type `dtype` cannot hold.
template <class Source>
class Screen {
 public:
  Screen(const Source& source, DType dtype) : source_(source), screen_(source.dtype(), dtype) {}

  [[nodiscard]] std::int64_t rows() const { return source_.rows(); }
  [[nodiscard]] static std::int64_t pieces() { return 1; }

  NULLSKIP_HOST_DEVICE Fault operator()(std::int64_t row, std::int64_t /*piece*/) const {
    const float scale = source_.scale(row);
    Fault fault = ValueScreen::of_scale(row, scale);
    source_.each(
        row, [&](int column, float value) { fault = fault.or_earlier(screen_.of_value(row, column, value, scale)); });
    return fault;
  }

 private:
  Source source_;
  ValueScreen screen_;
};

// The first of a row's `count` columns that breaks CSR's rules. The fault's column is its place in the row.
template <class Column>
NULLSKIP_HOST_DEVICE Fault check_columns(std::int64_t row, std::int64_t count, std::int64_t in, Column column_at) {
  std::int64_t previous = -1;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t column = column_at(i);
    if (column < 0 || column >= in) return Fault::at(row, i, kOutside);
    if (column <= previous) return Fault::at(row, i, kUnordered);
    previous = column;
  }
  return {};
}

struct CheckCsr {
  CsrView csr;

  [[nodiscard]] std::int64_t rows() const { return csr.rows; }
  [[nodiscard]] static std::int64_t pieces() { return 1; }

  NULLSKIP_HOST_DEVICE Fault operator()(std::int64_t row, std::int64_t /*piece*/) const {
    const std::int64_t first = csr.starts[row];
    return check_columns(row, csr.starts[row + 1] - first, csr.cols,
                         [&](std::int64_t i) { return csr.columns[first + i]; });
  }
};

// A packed row's columns or gaps, and the runs that begin in it.
struct CheckRows {
  Entries entries;
  std::int64_t out;
  std::int64_t in;

  [[nodiscard]] std::int64_t rows() const { return out; }
  [[nodiscard]] static std::int64_t pieces() { return 1; }

  NULLSKIP_HOST_DEVICE Fault operator()(std::int64_t row, std::int64_t /*piece*/) const {
    if (!entries.geometry().gapped()) {
      const std::int64_t first = entries.starts()[row];
      return check_columns(row, entries.starts()[row + 1] - first, in,
                           [&](std::int64_t i) { return entries.column(first + i); });
    }
    int column = -1;
    for (RowSlots slots(entries, row); !slots.done(); slots.advance()) {
      if (slots.begins_run() && entries.runs()[slots.run()].bits != slots.start(column).bits) {
        return Fault::at(row, 0, kBadRun);
      }
      const std::uint32_t gaps = entries.gaps()[slots.slot()];
      if (ends_row(gaps) != slots.last()) return Fault::at(row, 0, kBadEnd);
      bool ended = false;
      for (int i = 0; i < kStepEntries; ++i) {
        const int gap = gap_of(gaps, i);
        if (ended && gap != 0) return Fault::at(row, 0, kBadEnd);
        ended = gap == 0;
        if (ended && magnitude_bits(entries.value(slots.slot() * kStepEntries + i)) != 0) {
          return Fault::at(row, 0, kDirtyPadding);
        }
        column += gap;
      }
      if (column >= in) return Fault::at(row, 0, kOutside);
    }
    return {};
  }
};

// A share's empty runs, and the unused slots after its steps, which are fewer than its runs.
struct CheckShares {
  Entries entries;

  [[nodiscard]] std::int64_t rows() const { return entries.geometry().shares(); }
  [[nodiscard]] static std::int64_t pieces() { return kShareRuns; }

  NULLSKIP_HOST_DEVICE Fault operator()(std::int64_t row, std::int64_t piece) const {
    const int index = static_cast<int>(row);
    const Share share = entries.share(index);
    std::uint32_t bits = share.length(static_cast<int>(piece)) == 0 ? entries.runs()[row * kShareRuns + piece].bits : 0;
    const Geometry& geometry = entries.geometry();
    const std::int64_t end = index + 1 < geometry.shares() ? entries.share(index + 1).first_slot() : geometry.slots();
    if (const std::int64_t slot = piece + share.first_slot() + share.steps(); slot < end) {
      bits |= entries.gaps()[slot];
      for (int i = 0; i < kStepEntries; ++i) bits |= magnitude_bits(entries.value(slot * kStepEntries + i));
    }
    return bits == 0 ? Fault{} : Fault::at(row, 0, kDirtyShare);
  }
};

}  // namespace nullskip::unstructured
