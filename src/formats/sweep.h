// A sweep is a conversion written once for every device: a function of (row, piece), run over a grid in any order.
// On a CPU, one thread runs all the pieces of a row.
//
//   std::int64_t rows() const, pieces() const;
//   void or Fault operator()(std::int64_t row, std::int64_t piece) const;
//
// One that checks its input returns a Fault, and its runner reports the first in row-major order.
#pragma once

#include <cstdint>
#include <type_traits>

namespace nullskip {

// A position in a weight, and a code for what is wrong there. Lower bits mean an earlier position.
struct Fault {
  std::uint64_t bits = ~std::uint64_t{0};

  static constexpr Fault at(std::int64_t row, std::int64_t column, int code) {
    return {static_cast<std::uint64_t>(row << 32 | column << 8 | code)};
  }

  [[nodiscard]] constexpr bool found() const { return bits != Fault{}.bits; }
  [[nodiscard]] constexpr std::int64_t row() const { return static_cast<std::int64_t>(bits >> 32); }
  [[nodiscard]] constexpr std::int64_t column() const { return static_cast<std::int64_t>(bits >> 8 & 0xFFFFFFU); }
  [[nodiscard]] constexpr int code() const { return static_cast<int>(bits & 0xFFU); }
  [[nodiscard]] constexpr Fault or_earlier(Fault other) const { return other.bits < bits ? other : *this; }
};

template <class Sweep>
inline constexpr bool kChecks = std::is_same_v<std::invoke_result_t<Sweep, std::int64_t, std::int64_t>, Fault>;

}  // namespace nullskip
