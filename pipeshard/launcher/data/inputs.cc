#include "pipeshard/launcher/data/inputs.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// "int64[8,16]", or "int64[rows,16]" if any number of rows will do.
std::string WantedType(const proto::Input& input, std::optional<int64_t> rows) {
  std::string text = absl::StrCat(NameOf(ToDType(input.type())), "[",
                                  rows ? absl::StrCat(*rows) : std::string("rows"));
  for (int axis = 1; axis < input.shape_size(); ++axis) {
    absl::StrAppend(&text, ",", input.shape(axis));
  }
  return text + "]";
}

// What is wrong with `type` as the value of `input`, if anything.
std::optional<std::string> FindMismatch(const proto::Input& input, const TensorType& type,
                                        std::optional<int64_t> rows) {
  Shape wanted = ShapeOf(input);
  wanted[0] = rows.value_or(type.shape.empty() ? 0 : type.shape[0]);
  if (type.shape != wanted) return "has the wrong shape";
  return std::nullopt;
}

absl::Status CheckRowCounts(const std::vector<MatchedInput>& sources, const TensorTypes& offered) {
  for (const MatchedInput& source : sources) {
    const int64_t rows = offered.at(source.tensor).shape[0];
    const int64_t first_rows = offered.at(sources[0].tensor).shape[0];
    if (rows == 0) return InvalidArgument("tensor '", source.tensor, "' has no rows");
    if (rows != first_rows) {
      return InvalidArgument("tensor '", source.tensor, "' has ", Plural(rows, "row"), " and '",
                             sources[0].tensor, "' has ", first_rows, "; they must have as many");
    }
  }
  return absl::OkStatus();
}

// Without "labels" the tokens stand in, which would hide a slip in that name.
absl::Status CheckNoStrayLabels(const proto::Plan& plan, const TensorTypes& offered,
                                const Shape& shape) {
  for (const auto& [name, type] : offered) {
    if (type.shape != shape || !absl::StartsWithIgnoreCase(name, "label") ||
        std::ranges::count(plan.inputs(), name, &proto::Input::name) > 0)
      continue;
    return InvalidArgument("tensor '", name, "' would not be used; name it '", kLabelsInput,
                           "', or leave it out");
  }
  return absl::OkStatus();
}

// Past this, a float type lacks some whole numbers, so that one may have been rounded.
double LastExactInteger(DType dtype) {
  if (dtype == DType::kFloat64) return 0x1p53;
  if (dtype == DType::kFloat32) return 0x1p24;
  return dtype == DType::kFloat16 ? 0x1p11 : 0x1p8;
}

Tensor RepeatLastRow(Tensor given, const proto::Input& input) {
  if (given.shape()[0] == input.shape(0)) return given;
  Tensor full(TypeOf(input));
  const absl::Span<const std::byte> last_row = given.bytes().last(RowBytes(input));
  std::byte* next = std::ranges::copy(given.bytes(), full.bytes().data()).out;
  while (next != full.bytes().end()) next = std::ranges::copy(last_row, next).out;
  return full;
}

absl::Status AddWholeInputs(const proto::Plan& plan, const NamedTensors& batch,
                            InputValues& values) {
  for (int index = 0; index < plan.inputs_size(); ++index) {
    const proto::Input& input = plan.inputs(index);
    if (!input.is_in_batch()) continue;
    const auto given = batch.find(input.name());
    if (given == batch.end() || given->second.shape() != ShapeOf(input)) {
      return InvalidArgument("the model needs a tensor '", input.name(), "' of ",
                             TypeOf(input).ToString(), ", which does not count rows");
    }
    values[index] = given->second.As(ToDType(input.type()));
  }
  return absl::OkStatus();
}

// Returns the batch's rows, which must be `wanted_rows` if that is given.
absl::StatusOr<int64_t> AddRows(const proto::Plan& plan, const NamedTensors& batch,
                                std::optional<int64_t> wanted_rows, InputValues& values) {
  TensorTypes offered;
  for (const auto& [name, tensor] : batch) offered[name] = tensor.type();
  ASSIGN_OR_RETURN(const auto sources, MatchInputs(plan, offered, wanted_rows));
  const int64_t rows = sources.empty() ? plan.batch() : offered.at(sources[0].tensor).shape[0];
  if (rows > plan.batch()) {
    return InvalidArgument("it has ", rows, " rows, and the plan takes at most ", plan.batch());
  }
  for (const auto& [index, name] : sources) {
    const proto::Input& input = plan.inputs(index);
    ASSIGN_OR_RETURN(Tensor converted, ConvertRows(input, name, batch.at(name), 0));
    values[index] = RepeatLastRow(std::move(converted), input);
    RETURN_IF_ERROR(CheckRange(input, name, values[index], 0));
  }
  RETURN_IF_ERROR(AddWholeInputs(plan, batch, values));
  return rows;
}

}  // namespace

std::string DescribeTensors(const TensorTypes& tensors) {
  constexpr size_t kShown = 12;
  std::vector<std::string> texts;
  texts.reserve(tensors.size());
  for (const auto& [name, type] : tensors) {
    texts.push_back(absl::StrCat("'", name, "' ", type.ToString()));
  }
  return texts.empty() ? "no tensor" : JoinSome(texts, kShown, ", ");
}

absl::StatusOr<std::vector<MatchedInput>> MatchInputs(const proto::Plan& plan,
                                                      const TensorTypes& offered,
                                                      std::optional<int64_t> rows) {
  std::vector<MatchedInput> sources;
  std::vector<std::string> problems;
  for (int i = 0; i < plan.inputs_size(); ++i) {
    const proto::Input& input = plan.inputs(i);
    if (input.is_setting()) continue;
    const bool stands_in = !offered.contains(input.name()) && !input.default_input().empty();
    const std::string& name = stands_in ? input.default_input() : input.name();
    const std::optional<std::string> problem =
        offered.contains(name) ? FindMismatch(input, offered.at(name), rows) : "is missing";
    sources.push_back({i, name});
    if (!problem && stands_in)
      RETURN_IF_ERROR(CheckNoStrayLabels(plan, offered, offered.at(name).shape));
    if (!problem) continue;
    std::string text = absl::StrCat("tensor '", name, "' ", *problem, " (",
                                    name == kLabelsInput ? plan.loss() : "the model", " needs ",
                                    WantedType(input, rows), ")");
    if (std::ranges::count(problems, text) == 0) problems.push_back(std::move(text));
  }
  if (!problems.empty()) {
    return InvalidArgument(absl::StrJoin(problems, "; "), "; found ", DescribeTensors(offered));
  }
  RETURN_IF_ERROR(CheckRowCounts(sources, offered));
  return sources;
}

absl::StatusOr<Tensor> ConvertRows(const proto::Input& input, const std::string& name, Tensor rows,
                                   int64_t first_row) {
  const DType wanted = ToDType(input.type());
  if (rows.dtype() == wanted) return rows;
  if (!IsFloat(rows.dtype()) || IsFloat(wanted)) return rows.As(wanted);
  const Tensor wide = rows.As(DType::kFloat64);
  const absl::Span<const double> values = wide.elements<double>();
  const double limit = LastExactInteger(rows.dtype());
  const auto* bad = std::ranges::find_if_not(values, [&](double value) {
    return wanted == DType::kBool ? value == 0 || value == 1
                                  : value == std::floor(value) && std::abs(value) <= limit;
  });
  if (bad == values.end()) return rows.As(wanted);
  const int64_t row = first_row + (bad - values.begin()) / (std::ssize(values) / rows.shape()[0]);
  return InvalidArgument(
      "tensor '", name, "' holds floats, and row ", row, " has ", *bad, "; the model takes ",
      wanted == DType::kBool ? "only 0 and 1"
                             : absl::StrCat("whole numbers, which ", NameOf(rows.dtype()),
                                            " holds up to ", FormatExactly(limit)));
}

absl::Status CheckRange(const proto::Input& input, const std::string& name, const Tensor& rows,
                        int64_t first_row) {
  if (!input.has_range()) return absl::OkStatus();
  const proto::Input::Range& range = input.range();
  const absl::Span<const int64_t> values = rows.elements<int64_t>();
  const auto* bad = std::ranges::find_if(values, [&](int64_t value) {
    const bool is_ignored = range.allows_ignored_label() && value == kIgnoredLabel;
    return !is_ignored && (value < range.lowest() || value >= range.limit());
  });
  if (bad == values.end()) return absl::OkStatus();
  const int64_t row = first_row + (bad - values.begin()) / (std::ssize(values) / rows.shape()[0]);
  return InvalidArgument("tensor '", name, "', row ", row, ": ", *bad,
                         " is out of range; the model takes ", range.lowest(), " to ",
                         range.limit() - 1,
                         range.allows_ignored_label() ? ", or -100 for no label" : "");
}

Settings CompleteSettings(const proto::Plan& plan, Settings given) {
  for (const proto::Input& input : plan.inputs()) {
    if (!IsInBatch(input)) given.emplace(input.name(), input.default_setting());
  }
  return given;
}

InputValues SettingValues(const proto::Plan& plan, const Settings& settings) {
  InputValues values(plan.inputs_size());
  for (int i = 0; i < plan.inputs_size(); ++i) {
    if (IsInBatch(plan.inputs(i))) continue;
    Tensor setting(TensorType{DType::kFloat64, ShapeOf(plan.inputs(i))});
    std::ranges::fill(setting.elements<double>(), settings.at(plan.inputs(i).name()));
    values[i] = setting.As(ToDType(plan.inputs(i).type()));
  }
  return values;
}

absl::Status AddBatch(const proto::Plan& plan, const NamedTensors& batch, InputValues& values) {
  return AddRows(plan, batch, plan.batch(), values).status();
}

absl::StatusOr<int64_t> AddShortBatch(const proto::Plan& plan, const NamedTensors& batch,
                                      InputValues& values) {
  return AddRows(plan, batch, std::nullopt, values);
}

}  // namespace pipeshard
