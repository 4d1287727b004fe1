#include "pipeshard/cli/common/flag_values.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/shape.h"

namespace pipeshard::cli {
namespace {

std::vector<std::string> ListItems(const std::string& text) {
  std::vector<std::string> items = absl::StrSplit(text, ',');
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

}  // namespace

absl::StatusOr<std::string> ParseText(const std::string& text) {
  if (text.empty()) return InvalidArgument("the value is empty");
  if (text.starts_with("--")) {
    return InvalidArgument("its value is missing, since '", text,
                           "' looks like a flag; for a file of that name, write ./", text);
  }
  return text;
}

absl::StatusOr<int64_t> ParseInteger(const std::string& text, int64_t lowest, int64_t highest) {
  int64_t value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= lowest && value <= highest) return value;
  return InvalidArgument("'", text, "' is not a whole number from ", lowest, " to ", highest);
}

absl::StatusOr<double> ParseAmount(const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && std::isfinite(value) && value >= 0) return value;
  return InvalidArgument("'", text, "' is not a number of at least 0, such as 0.5 or 3e-4");
}

absl::StatusOr<double> ParseFraction(const std::string& text) {
  const absl::StatusOr<double> value = ParseAmount(text);
  if (value.ok() && *value < 1) return *value;
  return InvalidArgument("'", text, "' is not a number of at least 0 and below 1, such as 0.9");
}

absl::StatusOr<std::pair<double, double>> ParseBetas(const std::string& text) {
  const std::vector<std::string> items = ListItems(text);
  if (items.size() != 2) return InvalidArgument("'", text, "' is not two numbers such as 0.9,0.95");
  ASSIGN_OR_RETURN(const double first, ParseFraction(items[0]));
  ASSIGN_OR_RETURN(const double second, ParseFraction(items[1]));
  return std::pair(first, second);
}

absl::StatusOr<double> ParseEpsilon(const std::string& text) {
  const absl::StatusOr<double> value = ParseAmount(text);
  if (value.ok() && *value >= 1e-30 && *value <= 1) return *value;
  return InvalidArgument("'", text, "' is not a number from 1e-30 to 1, such as 1e-8");
}

absl::StatusOr<double> ParseGigabits(const std::string& text) {
  const absl::StatusOr<double> rate = ParseAmount(text);
  if (rate.ok() && *rate >= 1e-3 && *rate <= 1e6) return *rate;
  return InvalidArgument("'", text, "' is not a number of gigabits a second from 0.001 to 1000000");
}

absl::StatusOr<VirtualMesh::LocalShape> ParseMesh(const std::string& text) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(text, absl::MaxSplits(absl::ByAnyChar("xX"), 1));
  VirtualMesh::LocalShape shape;
  if (absl::SimpleAtoi(parts.first, &shape.hosts) &&
      absl::SimpleAtoi(parts.second, &shape.devices_per_host)) {
    return shape;
  }
  return InvalidArgument("'", text, "' is not HOSTSxDEVICES, such as 2x4");
}

absl::StatusOr<std::pair<std::string, int64_t>> ParseDim(const std::string& text) {
  const size_t sign = text.rfind('=');
  if (sign == std::string::npos || sign == 0) {
    return InvalidArgument("'", text, "' is not NAME=N, such as seq=128");
  }
  ASSIGN_OR_RETURN(const int64_t size, ParseInteger(text.substr(sign + 1), 1, kMaxElements));
  return std::pair(text.substr(0, sign), size);
}

absl::StatusOr<int64_t> ParseBytes(const std::string& text) {
  const Choices<double> units = {{"", 1},         {"B", 1},        {"KiB", 0x1p10}, {"MiB", 0x1p20},
                                 {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"K", 0x1p10},   {"M", 0x1p20},
                                 {"G", 0x1p30},   {"T", 0x1p40},   {"KB", 1e3},     {"MB", 1e6},
                                 {"GB", 1e9},     {"TB", 1e12}};
  const size_t end = std::min(text.size(), text.find_first_not_of("0123456789. "));
  const absl::StatusOr<double> number = ParseAmount(text.substr(0, end));
  const absl::StatusOr<double> unit = ParseChoice(text.substr(end), units);
  const double bytes = number.ok() && unit.ok() ? *number * *unit : 0;
  // A decimal fraction such as 1.1 is not exact in binary.
  const bool is_whole = std::abs(bytes - std::round(bytes)) < 1e-3;
  if (is_whole && bytes >= 1 && bytes <= 0x1p50) return std::llround(bytes);
  return InvalidArgument(
      "'", text, "' is not a whole number of bytes from 1 to 1024TiB, such as 8, 64KiB or 1MB");
}

absl::StatusOr<std::optional<int>> ParseCountOrAuto(const std::string& text) {
  if (absl::EqualsIgnoreCase(text, "auto")) return std::nullopt;
  const absl::StatusOr<int64_t> count = ParseInteger(text, 1, std::numeric_limits<int>::max());
  if (!count.ok()) return InvalidArgument(count.status().message(), ", or auto");
  return static_cast<int>(*count);
}

absl::StatusOr<std::vector<MeshShape>> ParseMeshShapes(const std::string& text) {
  std::vector<MeshShape> shapes;
  if (absl::EqualsIgnoreCase(text, "auto")) return shapes;
  for (const std::string& item : ListItems(text)) {
    const absl::StatusOr<VirtualMesh::LocalShape> shape = ParseMesh(item);
    if (!shape.ok() || !VirtualMesh::Local(*shape).ok()) {
      return InvalidArgument("'", item, "' is not ROWSxCOLUMNS of 1 to ", VirtualMesh::kMaxDevices,
                             " devices; write a list such as 2x1,2x1,4x1, or auto");
    }
    shapes.push_back({.rows = shape->hosts, .columns = shape->devices_per_host});
  }
  return shapes;
}

absl::StatusOr<AxisShardings> ParseShardings(const std::string& text) {
  using enum Sharding;
  Choices<std::optional<Sharding>> choices = {{"data", kData},       {"zero1", kZero1},
                                              {"zero3", kZero3},     {"tensor", kTensor},
                                              {"context", kContext}, {"expert", kExpert}};
  const std::vector<std::string> items = ListItems(text);
  AxisShardings shardings;
  for (const std::string& item : items) {
    const size_t sign = item.find('=');
    if (sign == std::string::npos) continue;
    const std::string kind(absl::StripAsciiWhitespace(item.substr(0, sign)));
    ASSIGN_OR_RETURN(const std::optional<Sharding> sharding, ParseChoice(kind, choices));
    ASSIGN_OR_RETURN(const int64_t size,
                     ParseInteger(item.substr(sign + 1), 1, VirtualMesh::kMaxDevices));
    shardings.axes.push_back({sharding.value(), static_cast<int>(size)});
  }
  if (shardings.axes.size() == items.size()) return shardings;
  if (!shardings.axes.empty() || items.size() > 2) {
    return InvalidArgument("'", text, "' lacks the size of an axis; write one for each, such as ",
                           "zero1=2,context=2,tensor=4");
  }
  if (items.size() == 1) choices.emplace_back("auto", std::nullopt);
  ASSIGN_OR_RETURN(shardings.rows, ParseChoice(items[0], choices));
  if (items.size() == 2) {
    ASSIGN_OR_RETURN(shardings.columns, ParseChoice(items[1], choices));
  }
  return shardings;
}

}  // namespace pipeshard::cli
