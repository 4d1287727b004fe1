// The text of a flag as a value. Numbers are decimal in every locale, and "010" is ten.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard::cli {

absl::StatusOr<std::string> ParseText(const std::string& text);  // Any but the empty one.
absl::StatusOr<int64_t> ParseInteger(const std::string& text, int64_t lowest, int64_t highest);
absl::StatusOr<double> ParseAmount(const std::string& text);    // Finite, and at least 0.
absl::StatusOr<double> ParseFraction(const std::string& text);  // At least 0, and below 1.
absl::StatusOr<std::pair<double, double>> ParseBetas(const std::string& text);  // "0.9,0.95".
absl::StatusOr<double> ParseEpsilon(const std::string& text);
absl::StatusOr<double> ParseGigabits(const std::string& text);
absl::StatusOr<VirtualMesh::LocalShape> ParseMesh(const std::string& text);
absl::StatusOr<std::pair<std::string, int64_t>> ParseDim(const std::string& text);
// "8", "64KiB", "1.5 MiB" or "1MB". KB, MB, GB and TB are powers of 1000; K, M, G and T of 1024.
absl::StatusOr<int64_t> ParseBytes(const std::string& text);

// "auto" is no value.
absl::StatusOr<std::optional<int>> ParseCountOrAuto(const std::string& text);
// "2x1,2x1,4x1"; "auto" is none.
absl::StatusOr<std::vector<MeshShape>> ParseMeshShapes(const std::string& text);

struct AxisShardings {
  std::optional<Sharding> rows;
  std::optional<Sharding> columns;  // Only if two were named.
  std::vector<MeshAxis> axes;       // In place of both, if they have sizes.
};
// "zero1", "zero1,tensor", "zero1=2,context=2,tensor=4" or "auto".
absl::StatusOr<AxisShardings> ParseShardings(const std::string& text);

template <typename T>
using Choices = std::vector<std::pair<std::string, T>>;

template <typename T>
std::string ChoiceNames(const Choices<T>& choices, absl::string_view separator) {
  return absl::StrJoin(choices, separator,
                       [](std::string* text, const auto& choice) { *text += choice.first; });
}

template <typename T>
absl::StatusOr<T> ParseChoice(const std::string& text, const Choices<T>& choices) {
  for (const auto& [name, value] : choices) {
    if (absl::EqualsIgnoreCase(name, text)) return value;
  }
  return InvalidArgument("'", text, "' is not one of ", ChoiceNames(choices, ", "));
}

}  // namespace pipeshard::cli
