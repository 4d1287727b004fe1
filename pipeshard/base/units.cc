#include "pipeshard/base/units.h"

#include <array>
#include <charconv>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace pipeshard {
namespace {

std::string Scaled(double value, double base, const std::vector<const char*>& units) {
  size_t unit = 0;
  while (value >= base && unit + 1 < units.size()) {
    value /= base;
    ++unit;
  }
  return absl::StrFormat("%.*f%s", unit == 0 ? 0 : 1, value, units[unit]);
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  return Scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::string FormatSeconds(double seconds) {
  return Scaled(seconds * 1e6, 1000, {" us", " ms", " s"});
}

std::string FormatCount(int64_t count) {
  return Scaled(static_cast<double>(count), 1000, {"", "K", "M", "B", "T"});
}

std::string Plural(int64_t count, absl::string_view noun, absl::string_view suffix) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : suffix);
}

std::string FormatExactly(double value) {
  std::array<char, 32> text = {};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string JoinSome(std::vector<std::string> items, size_t most, absl::string_view separator) {
  if (items.size() > most) {
    items[most] = absl::StrCat("and ", items.size() - most, " more");
    items.resize(most + 1);
  }
  return absl::StrJoin(items, separator);
}

}  // namespace pipeshard
