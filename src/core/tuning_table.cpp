#include "core/tuning_table.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace nullskip {
namespace {

constexpr std::string_view kMagic = "nullskip-tuning";
constexpr int kFormatVersion = 1;
constexpr std::size_t kLongestLine = 2048;

// Removes the text up to a separator, or all of it, and gives that.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

template <class Number>
bool read(std::string_view text, Number& number) {
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && stop == text.data() + text.size() && number >= 0 &&
         std::isfinite(static_cast<double>(number));
}

// Unlike to_string, it ignores the locale.
std::string written(double number) {
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), number, std::chars_format::general, 5).ptr};
}

std::optional<TuningRecord> parse_record(std::string_view fields) {
  TuningRecord record{};
  if (!read(take(fields, '\t'), record.handicap) || fields.empty()) return std::nullopt;
  while (!fields.empty()) {
    std::string_view words = take(fields, '\t');
    Timing& timing = record.timings.emplace_back();
    timing.kernel = take(words, ' ');
    if (!read(take(words, ' '), timing.settings.stages) || !read(take(words, ' '), timing.settings.splits) ||
        !read(words, timing.us)) {
      return std::nullopt;
    }
  }
  return record;
}

}  // namespace

std::string to_text(const TuningTable& table) {
  std::string text = std::string(kMagic) + ' ' + std::to_string(kFormatVersion) + '\n';
  for (const auto& [key, record] : table.items()) {
    text += key + '\t' + written(record.handicap);
    for (const auto& [kernel, settings, us] : record.timings) {
      text += '\t' + kernel + ' ' + std::to_string(settings.stages) + ' ' + std::to_string(settings.splits) + ' ';
      text += written(us);
    }
    text += '\n';
  }
  return text;
}

std::optional<TuningTable> parse_tuning_table(std::string_view text) {
  TuningTable table;
  std::string_view header = take(text, '\n');
  int version = 0;
  if (take(header, ' ') != kMagic || !read(take(header, ' '), version) || version < kFormatVersion) return table;
  if (version > kFormatVersion) return std::nullopt;
  while (text.find('\n') != std::string_view::npos) {  // a line without its end was cut
    std::string_view line = take(text, '\n');
    if (line.size() > kLongestLine) continue;
    const std::string key(take(line, '\t'));
    if (std::optional<TuningRecord> record = parse_record(line)) table.put(key, std::move(*record));
  }
  return table;
}

}  // namespace nullskip
