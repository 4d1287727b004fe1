#include "pipeshard/launcher/data_file.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "absl/strings/match.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

int64_t RowElements(const proto::Input& input) {
  return RowBytes(input) / SizeOf(ToDType(input.type()));
}

// Where the text starts, after any UTF-8 byte order mark.
absl::StatusOr<int64_t> TextStart(const InputFile& file) {
  constexpr absl::string_view kMark = "\xEF\xBB\xBF";
  ASSIGN_OR_RETURN(const std::string head,
                   file.Read(0, std::min<int64_t>(file.size(), kMark.size())));
  if (absl::StartsWith(head, "\xFF\xFE") || absl::StartsWith(head, "\xFE\xFF")) {
    return InvalidArgument(
        "the text is UTF-16 or UTF-32, whose bytes are mostly padding; save it as UTF-8");
  }
  return head == kMark ? std::ssize(kMark) : 0;
}

}  // namespace

absl::StatusOr<DataFile> DataFile::Open(const std::string& path) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  if (absl::EndsWithIgnoreCase(path, ".txt")) return DataFile{std::move(file), /*is_text=*/true};
  absl::StatusOr<StoredTensors> tensors = ReadSafetensorsHeader(file);
  if (tensors.ok()) return DataFile{std::move(file), /*is_text=*/false, *std::move(tensors)};
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return tensors.status();
  return InvalidArgument(tensors.status().message(),
                         "; data is safetensors, or text in a file whose name ends in .txt");
}

TensorTypes TypesOf(const StoredTensors& tensors) {
  TensorTypes types;
  for (const auto& [name, stored] : tensors) types[name] = stored.type;
  return types;
}

absl::StatusOr<Dataset> Dataset::Create(DataFile data, const proto::Plan& plan) {
  Dataset dataset(std::move(data.file), plan);
  RETURN_IF_ERROR(At(dataset.file_.path(), data.is_text ? dataset.FindTextColumns()
                                                        : dataset.FindTensorColumns(data.tensors)));
  return dataset;
}

absl::Status Dataset::FindTensorColumns(const StoredTensors& tensors) {
  ASSIGN_OR_RETURN(const auto sources, MatchInputs(*plan_, TypesOf(tensors), std::nullopt));
  if (sources.empty()) return InvalidArgument("the plan takes no data");
  for (const auto& [input, name] : sources) {
    const StoredTensor& stored = tensors.at(name);
    columns_.push_back({&plan_->inputs(input), name, stored.type.dtype, stored.offset});
    rows_ = stored.type.shape[0];
  }
  return absl::OkStatus();
}

absl::Status Dataset::FindTextColumns() {
  ASSIGN_OR_RETURN(const int64_t start, TextStart(file_));
  const int64_t shift = plan_->loss() == "next-token" ? 0 : 1;  // That loss shifts by itself.
  TensorTypes wanted;
  for (const proto::Input& input : plan_->inputs()) {
    if (input.is_setting()) continue;
    wanted[input.name()] = TypeOf(input);
    columns_.push_back(
        {&input, input.name(), DType::kUInt8, start + (input.name() == kLabelsInput ? shift : 0)});
  }
  const TensorType tokens = wanted.empty() ? TensorType() : wanted.begin()->second;
  if (wanted.size() != 2 || wanted.rbegin()->second != tokens || tokens.dtype != DType::kInt64 ||
      tokens.shape.size() != 2 || tokens.shape[1] == 0) {
    return InvalidArgument("text needs a model with one input of tokens and a label for each, but ",
                           "this one with ", plan_->loss(), " takes ", DescribeTensors(wanted),
                           "; use a safetensors file");
  }
  const int64_t window = tokens.shape[1];
  const int64_t bytes = file_.size() - start;
  if (bytes < window + shift) {
    return InvalidArgument("the text is too short: it has ", Plural(bytes, "byte"),
                           ", and one row takes ", window + shift);
  }
  rows_ = (bytes - shift) / window;
  return absl::OkStatus();
}

absl::Status Dataset::CheckValues(int64_t steps) const {
  const int64_t rows = steps >= CeilDiv(rows_, plan_->batch()) ? rows_ : steps * plan_->batch();
  for (const Column& column : columns_) RETURN_IF_ERROR(CheckColumn(column, rows));
  return absl::OkStatus();
}

absl::Status Dataset::CheckColumn(const Column& column, int64_t rows) const {
  constexpr int64_t kElementsAtOnce = 1 << 17;
  const proto::Input& input = *column.input;
  const bool takes_every_byte = input.range().lowest() <= 0 && input.range().limit() > 255;
  if (!input.has_range() || (column.dtype == DType::kUInt8 && takes_every_byte)) {
    return absl::OkStatus();
  }
  const int64_t at_once = CeilDiv(kElementsAtOnce, std::max<int64_t>(RowElements(input), 1));
  for (int64_t row = 0; row < rows; row += at_once) {
    ASSIGN_OR_RETURN(const Tensor values, ReadRows(column, row, std::min(at_once, rows - row)));
    RETURN_IF_ERROR(
        At(file_.path(), CheckRange(input, column.name, values.As(DType::kInt64), row)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Dataset::ReadRows(const Column& column, int64_t first_row,
                                         int64_t count) const {
  Shape shape = ShapeOf(*column.input);
  shape[0] = count;
  Tensor result(TensorType{column.dtype, shape});
  const int64_t row_bytes = RowElements(*column.input) * SizeOf(column.dtype);
  for (int64_t done = 0; done < count;) {
    const int64_t row = (first_row + done) % rows_;
    const int64_t taken = std::min(count - done, rows_ - row);
    RETURN_IF_ERROR(file_.Read(column.offset + row * row_bytes,
                               result.bytes().subspan(done * row_bytes, taken * row_bytes)));
    done += taken;
  }
  return result;
}

absl::StatusOr<NamedTensors> Dataset::ReadBatch(int64_t step) const {
  const auto first_row = static_cast<int64_t>(absl::int128(step) * plan_->batch() % rows_);
  NamedTensors batch;
  for (const Column& column : columns_) {
    ASSIGN_OR_RETURN(batch[column.input->name()], ReadRows(column, first_row, plan_->batch()));
  }
  return batch;
}

std::optional<std::string> FindInputEqualToLabels(const NamedTensors& batch) {
  if (!batch.contains(kLabelsInput)) return std::nullopt;
  const Tensor labels = batch.at(kLabelsInput).As(DType::kInt64);
  const auto is_ignored = [](int64_t label) { return label == kIgnoredLabel; };
  if (std::ranges::all_of(labels.elements<int64_t>(), is_ignored)) return std::nullopt;
  const auto repeats = [&](int64_t label, int64_t id) { return is_ignored(label) || label == id; };
  for (const auto& [name, tensor] : batch) {
    if (name == kLabelsInput || IsFloat(tensor.dtype()) || tensor.shape() != labels.shape()) {
      continue;
    }
    const Tensor ids = tensor.As(DType::kInt64);
    if (std::ranges::equal(labels.elements<int64_t>(), ids.elements<int64_t>(), repeats)) {
      return name;
    }
  }
  return std::nullopt;
}

}  // namespace pipeshard
