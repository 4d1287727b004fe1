#include "pipeshard/launcher/data/table.h"

#include <algorithm>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/plan/query/queries.h"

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

// The same elements, of which `stored` has the first index changing fastest.
Tensor ToRowMajor(const Tensor& stored) {
  Tensor rows(stored.type());
  const Shape strides = DenseStrides(stored.shape());
  const int64_t size = SizeOf(stored.dtype());
  for (int64_t source = 0; source < NumElements(stored.shape()); ++source) {
    int64_t target = 0;
    int64_t rest = source;
    for (size_t axis = 0; axis < strides.size(); rest /= stored.shape()[axis++]) {
      target += rest % stored.shape()[axis] * strides[axis];
    }
    std::ranges::copy(stored.bytes().subspan(source * size, size),
                      rows.bytes().begin() + target * size);
  }
  return rows;
}

// `length` tokens of each row from `first` on. Where a row has no more, the label is ignored.
Tensor WindowOf(Tensor tokens, int64_t first, int64_t length) {
  const int64_t width = tokens.shape()[1];
  if (first == 0 && width == length) return tokens;
  Tensor window(TensorType{DType::kInt64, {tokens.shape()[0], length}});
  std::ranges::fill(window.elements<int64_t>(), kIgnoredLabel);
  for (int64_t row = 0; row < tokens.shape()[0]; ++row) {
    std::ranges::copy(
        tokens.elements<int64_t>().subspan(row * width + first, std::min(length, width - first)),
        window.elements<int64_t>().begin() + row * length);
  }
  return window;
}

}  // namespace

absl::StatusOr<DataTable> DataTable::Create(DataFile file, const proto::Plan& plan) {
  DataTable table(std::move(file));
  RETURN_IF_ERROR(At(table.file_.bytes.path(), table.file_.format == DataFile::Format::kSafetensors
                                                   ? table.FindTensorColumns(plan)
                                                   : table.FindArrayColumns(plan)));
  return table;
}

absl::Status DataTable::FindTensorColumns(const proto::Plan& plan) {
  TensorTypes offered;
  for (const auto& [name, stored] : file_.tensors) offered[name] = stored.type;
  ASSIGN_OR_RETURN(const auto sources, MatchInputs(plan, offered, std::nullopt));
  if (sources.empty()) return InvalidArgument("the plan takes no data");
  for (const auto& [input, name] : sources) {
    const StoredTensor& stored = file_.tensors.at(name);
    columns_.push_back({&plan.inputs(input), name, {stored.type, stored.offset}});
    rows_ = stored.type.shape[0];
  }
  return absl::OkStatus();
}

absl::Status DataTable::FindArrayColumns(const proto::Plan& plan) {
  TensorTypes wanted;
  for (const proto::Input& input : plan.inputs()) {
    if (!input.is_setting()) wanted[input.name()] = TypeOf(input);
  }
  if (TakesTokens(wanted)) return FindTokenColumns(plan, wanted.begin()->second.shape[1]);
  if (file_.format != DataFile::Format::kNpy || wanted.size() != 1) {
    return InvalidArgument("the ", file_.format == DataFile::Format::kText ? "text" : "array",
                           " needs a model with one input of tokens, and at most a ",
                           "label for each, but this one takes ", DescribeTensors(wanted),
                           "; use a safetensors file");
  }
  const std::string& name = wanted.begin()->first;
  ASSIGN_OR_RETURN(const auto sources, MatchInputs(plan, {{name, file_.array.type}}, std::nullopt));
  columns_.push_back({&plan.inputs(sources[0].input), name, file_.array});
  rows_ = file_.array.type.shape[0];
  return absl::OkStatus();
}

absl::Status DataTable::FindTokenColumns(const proto::Plan& plan, int64_t window) {
  RETURN_IF_ERROR(CheckVocabulary(plan));
  const Shape& shape = file_.array.type.shape;
  const int64_t shift = plan.loss() == "cross-entropy" ? 1 : 0;  // Others shift by themselves.
  const bool is_text = file_.format == DataFile::Format::kText;
  const bool is_flat = shape.size() == 1;
  if (is_flat && shape[0] < window + shift) {
    return InvalidArgument("the ", is_text ? "text" : "array", " is too short: it has ",
                           Plural(shape[0], is_text ? "byte" : "token"), ", and one row takes ",
                           window + shift);
  }
  if (!is_flat &&
      (shape.size() > 2 || shape[0] == 0 || shape[1] < window || shape[1] > window + shift)) {
    return InvalidArgument("it has the shape ", ShapeToString(shape),
                           ", and the model takes rows of ", Plural(window, "token"),
                           "; to cut it into such rows, save it with reshape(-1)");
  }
  has_tokens_ = true;
  rows_ = is_flat ? (shape[0] - shift) / window : shape[0];
  for (const proto::Input& input : plan.inputs()) {
    if (input.is_setting()) continue;
    Column column = {&input, input.name(), file_.array, input.name() == kLabelsInput ? shift : 0};
    if (is_flat) {
      column.rows.type.shape = {rows_, window};
      column.rows.offset += std::exchange(column.first, 0) * SizeOf(column.rows.type.dtype);
      column.rows.is_column_major = false;
    }
    columns_.push_back(std::move(column));
  }
  return absl::OkStatus();
}

// The built-in model has no tokenizer of its own, so any numbers will do as its tokens.
absl::Status DataTable::CheckVocabulary(const proto::Plan& plan) const {
  int64_t vocabulary = 0;
  for (const proto::Input& input : plan.inputs())
    vocabulary = std::max(vocabulary, input.range().limit());
  if (file_.format == DataFile::Format::kText && !plan.model_path().empty() &&
      vocabulary > 1 << 8) {
    return InvalidArgument(
        "a text's tokens are its bytes, but the model has a vocabulary of ", vocabulary,
        "; run the text through the model's tokenizer, and save the tokens as .npy");
  }
  if (file_.format == DataFile::Format::kBare && vocabulary > 1 << 16) {
    return InvalidArgument("a .bin file is bare uint16 tokens, which cannot cover a vocabulary of ",
                           vocabulary, "; save them with numpy.save, which records their type");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> DataTable::ReadStored(const StoredArray& rows, int64_t first_row,
                                             int64_t count) const {
  TensorType type = rows.type;
  type.shape[0] = count;
  Tensor values(type);
  const int64_t size = SizeOf(type.dtype);
  if (rows.is_column_major) {
    RETURN_IF_ERROR(file_.bytes.ReadRuns(rows.offset + first_row * size, count * size, rows_ * size,
                                         values.bytes()));
    values = ToRowMajor(values);
  } else {
    RETURN_IF_ERROR(
        file_.bytes.Read(rows.offset + first_row * (type.bytes() / count), values.bytes()));
  }
  if (rows.is_big_endian) SwapBytes(values);
  return values;
}

absl::StatusOr<Tensor> DataTable::ReadColumn(const Column& column, int64_t first_row,
                                             int64_t count) const {
  const proto::Input& input = *column.input;
  const std::string& path = file_.bytes.path();
  ASSIGN_OR_RETURN(Tensor values, ReadStored(column.rows, first_row, count));
  ASSIGN_OR_RETURN(values, At(path, ConvertRows(input, column.name, std::move(values), first_row)));
  if (has_tokens_) {
    RETURN_IF_ERROR(At(path, CheckTokens(values, first_row)));
    values = WindowOf(std::move(values), column.first, input.shape(1));
  }
  RETURN_IF_ERROR(At(path, CheckRange(input, column.name, values, first_row)));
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
