#include "pipeshard/launcher/data/dataset.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/data/order.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

absl::StatusOr<Dataset> Dataset::Create(std::vector<DataFile> files, const proto::Plan& plan,
                                        std::optional<uint32_t> shuffle_seed) {
  if (files.empty()) return InvalidArgument("there is no data file");
  Dataset dataset(plan, shuffle_seed);
  int64_t rows = 0;
  for (DataFile& file : files) {
    ASSIGN_OR_RETURN(DataTable table, DataTable::Create(std::move(file), plan));
    rows += table.rows();
    if (rows > kMaxElements) return InvalidArgument("the data has over ", kMaxElements, " rows");
    dataset.tables_.push_back(std::move(table));
    dataset.ends_.push_back(rows);
  }
  return dataset;
}

int64_t Dataset::batches() const { return CeilDiv(rows(), plan_->batch()); }

NamedTensors Dataset::Allocate(int64_t count) const {
  NamedTensors tensors;
  for (const proto::Input& input : plan_->inputs()) {
    if (input.is_setting()) continue;
    TensorType type = TypeOf(input);
    type.shape[0] = count;
    tensors[input.name()] = Tensor(std::move(type));
  }
  return tensors;
}

int64_t Dataset::RowsWith(int64_t values) const {
  int64_t row_values = 0;
  for (const proto::Input& input : plan_->inputs()) {
    if (!input.is_setting()) row_values += RowBytes(input) / SizeOf(ToDType(input.type()));
  }
  return CeilDiv(values, std::max<int64_t>(row_values, 1));
}

absl::Status Dataset::ReadInto(int64_t first_row, int64_t count, int64_t target_row,
                               NamedTensors& target) const {
  for (int64_t done = 0; done < count;) {
    const int64_t row = first_row + done;
    const auto end = std::ranges::upper_bound(ends_, row);
    const DataTable& table = tables_[end - ends_.begin()];
    const int64_t taken = std::min(count - done, *end - row);
    RETURN_IF_ERROR(table.Read(row - (*end - table.rows()), taken, target_row + done, target));
    done += taken;
  }
  return absl::OkStatus();
}

absl::StatusOr<NamedTensors> Dataset::ReadUpTo(int64_t first_row, int64_t count) const {
  const int64_t taken = std::min(count, rows() - first_row);
  NamedTensors tensors = Allocate(taken);
  RETURN_IF_ERROR(ReadInto(first_row, taken, 0, tensors));
  return tensors;
}

absl::Status Dataset::CheckFirstRows(int64_t steps) const {
  const int64_t used = shuffle_seed_ || steps >= batches() ? rows() : steps * plan_->batch();
  const int64_t checked = std::min(used, RowsWith(1 << 23));
  const int64_t at_once = RowsWith(1 << 17);
  for (int64_t row = 0; row < checked; row += at_once) {
    RETURN_IF_ERROR(ReadUpTo(row, std::min(at_once, checked - row)).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<NamedTensors> Dataset::ReadBatch(int64_t step) const {
  NamedTensors batch = Allocate(plan_->batch());
  for (int64_t done = 0; done < plan_->batch();) {
    const absl::int128 position = absl::int128(step) * plan_->batch() + done;
    auto row = static_cast<int64_t>(position % rows());
    const int64_t taken = shuffle_seed_ ? 1 : std::min(plan_->batch() - done, rows() - row);
    if (shuffle_seed_) {
      row = ShuffledRow(row, rows(), *shuffle_seed_, static_cast<uint64_t>(position / rows()));
    }
    RETURN_IF_ERROR(ReadInto(row, taken, done, batch));
    done += taken;
  }
  return batch;
}

absl::StatusOr<NamedTensors> Dataset::ReadBatchOfOnePass(int64_t index) const {
  return ReadUpTo(index * plan_->batch(), plan_->batch());
}

absl::StatusOr<std::map<std::string, std::string>> Dataset::Identity() const {
  constexpr int64_t kSamples = 64;
  const int64_t stride = CeilDiv(rows(), kSamples);
  uint64_t fingerprint = 0;
  for (int64_t row = 0; row < rows(); row += stride) {
    ASSIGN_OR_RETURN(const NamedTensors sample, ReadUpTo(row, std::min(stride, RowsWith(1 << 14))));
    for (const auto& [name, tensor] : sample) {
      fingerprint = MixBits(fingerprint) + Fingerprint(AsText(tensor.bytes()));
    }
  }
  return std::map<std::string, std::string>{
      {"the number of rows in the data", absl::StrCat(rows())},
      {"the data's fingerprint", absl::StrCat(absl::Hex(fingerprint, absl::kZeroPad16))},
      {"the order of the rows",
       shuffle_seed_ ? absl::StrCat("shuffled with seed ", *shuffle_seed_) : "not shuffled"}};
}

absl::StatusOr<std::optional<std::string>> Dataset::FindInputEqualToLabels() const {
  ASSIGN_OR_RETURN(const NamedTensors batch, ReadUpTo(0, RowsWith(1 << 17)));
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
