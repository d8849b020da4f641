#include "core/tuning_key.h"

#include <algorithm>
#include <bit>
#include <locale>
#include <sstream>

#include "core/message.h"

namespace nullskip {
namespace {

// In percent. They avoid the round figures that models are pruned to, so that like layers fall in one class.
constexpr int kDensityEdges[] = {3, 7, 13, 18, 27, 37, 55, 75};

int density_class(const Format& format, std::int64_t stored) {
  const auto* edge = std::ranges::find_if(
      kDensityEdges, [&](int percent) { return 100 * stored <= percent * format.out * format.in; });
  return edge == std::end(kDensityEdges) ? 100 : *edge;
}

void write_pattern(std::ostream& key, const Format& format) {
  if (format.pattern == Pattern::semi) {
    key << "2:4";
    return;
  }
  std::int64_t stored = format.entries;
  if (format.pattern == Pattern::block) {
    key << "block:" << format.block;
    stored = format.blocks * format.block.rows * format.block.cols;
  } else {
    key << (format.gapped ? "unstructured" : "csr");
  }
  key << " up to " << density_class(format, stored) << "% dense";
}

}  // namespace

std::string tuning_key(std::string_view hardware, const Problem& problem) {
  const Format& format = problem.weight.format;
  const std::uint64_t most_tokens = std::bit_ceil(static_cast<std::uint64_t>(problem.tokens()));
  std::ostringstream key;
  key.imbue(std::locale::classic());
  key << hardware;
  if (problem.device().kind == DeviceKind::cpu) key << ", threads " << problem.threads;
  write_pattern(key << "; ", format);
  key << "; " << format.dtype << " weight; " << problem.x.dtype << " x" << (format.fast_accum ? ", fast_accum" : "")
      << "; " << format.out << "x" << format.in << "; " << most_tokens / 2 + 1 << "-" << most_tokens << " tokens";
  return key.str();
}

}  // namespace nullskip
