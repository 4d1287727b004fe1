#include "pipeshard/launcher/data_table.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/inputs.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

void SwapBytes(Tensor& tensor) {
  const int64_t size = SizeOf(tensor.dtype());
  for (auto* element = tensor.bytes().begin(); element != tensor.bytes().end(); element += size) {
    std::reverse(element, element + size);
  }
}

// A model may count a negative index from the end, but such a token has only overflowed its type.
absl::Status CheckTokens(const Tensor& rows, int64_t first_row) {
  const absl::Span<const int64_t> tokens = rows.elements<int64_t>();
  const auto* bad = std::ranges::find_if(tokens, [](int64_t token) { return token < 0; });
  if (bad == tokens.end()) return absl::OkStatus();
  return InvalidArgument("row ", first_row + (bad - tokens.begin()) / rows.shape()[1],
                         " has the negative token ", *bad,
                         "; is the array's type too narrow for the vocabulary?");
}

// One input of tokens, and perhaps a label for each.
bool TakesTokens(const TensorTypes& wanted) {
  if (wanted.size() - wanted.count(kLabelsInput) != 1) return false;
  const TensorType& tokens = wanted.begin()->second;
  return wanted.rbegin()->second == tokens && tokens.dtype == DType::kInt64 &&
         tokens.shape.size() == 2 && tokens.shape[1] > 0;
}

}  // namespace

absl::StatusOr<DataTable> DataTable::Create(DataFile file, const proto::Plan& plan) {
  DataTable table(std::move(file));
  RETURN_IF_ERROR(At(table.file_.bytes.path(), table.file_.tokens ? table.FindTokenColumns(plan)
                                                                  : table.FindTensorColumns(plan)));
  return table;
}

absl::Status DataTable::FindTensorColumns(const proto::Plan& plan) {
  TensorTypes offered;
  for (const auto& [name, stored] : file_.tensors) offered[name] = stored.type;
  ASSIGN_OR_RETURN(const auto sources, MatchInputs(plan, offered, std::nullopt));
  if (sources.empty()) return InvalidArgument("the plan takes no data");
  for (const auto& [input, name] : sources) {
    const StoredTensor& stored = file_.tensors.at(name);
    columns_.push_back({&plan.inputs(input), name, stored.type.dtype, stored.offset});
    rows_ = stored.type.shape[0];
  }
  return absl::OkStatus();
}

absl::Status DataTable::FindTokenColumns(const proto::Plan& plan) {
  const StoredTokens& tokens = *file_.tokens;
  const int64_t shift = plan.loss() == "cross-entropy" ? 1 : 0;  // Others shift by themselves.
  TensorTypes wanted;
  for (const proto::Input& input : plan.inputs()) {
    if (input.is_setting()) continue;
    wanted[input.name()] = TypeOf(input);
    const int64_t first = input.name() == kLabelsInput ? shift : 0;
    columns_.push_back(
        {&input, input.name(), tokens.dtype, tokens.offset + first * SizeOf(tokens.dtype)});
  }
  const char* kind = file_.is_text ? "text" : "array";
  if (!TakesTokens(wanted)) {
    return InvalidArgument("the ", kind, " needs a model with one input of tokens, and at most a ",
                           "label for each, but this one takes ", DescribeTensors(wanted),
                           "; use a safetensors file");
  }
  const int64_t window = wanted.begin()->second.shape[1];
  if (tokens.count < window + shift) {
    return InvalidArgument("the ", kind, " is too short: it has ",
                           Plural(tokens.count, file_.is_text ? "byte" : "token"),
                           ", and one row takes ", window + shift);
  }
  rows_ = (tokens.count - shift) / window;
  return absl::OkStatus();
}

absl::StatusOr<Tensor> DataTable::ReadColumn(const Column& column, int64_t first_row,
                                             int64_t count) const {
  const proto::Input& input = *column.input;
  Shape shape = ShapeOf(input);
  shape[0] = count;
  Tensor values(TensorType{column.dtype, shape});
  const int64_t row_bytes = std::ssize(values.bytes()) / count;
  RETURN_IF_ERROR(file_.bytes.Read(column.offset + first_row * row_bytes, values.bytes()));
  if (file_.tokens && file_.tokens->is_big_endian) SwapBytes(values);
  if (column.dtype != ToDType(input.type())) values = values.As(ToDType(input.type()));
  if (file_.tokens) RETURN_IF_ERROR(At(file_.bytes.path(), CheckTokens(values, first_row)));
  RETURN_IF_ERROR(At(file_.bytes.path(), CheckRange(input, column.name, values, first_row)));
  return values;
}

absl::Status DataTable::Read(int64_t first_row, int64_t count, int64_t target_row,
                             NamedTensors& target) const {
  for (const Column& column : columns_) {
    ASSIGN_OR_RETURN(const Tensor values, ReadColumn(column, first_row, count));
    std::ranges::copy(values.bytes(), target.at(column.input->name()).bytes().begin() +
                                          target_row * RowBytes(*column.input));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
