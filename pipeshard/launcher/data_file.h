// Training data on disk. It is read a batch at a time, and is never in memory whole.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/launcher/inputs.h"

namespace pipeshard {

// A safetensors file, or a text file if its name ends in ".txt".
struct DataFile {
  static absl::StatusOr<DataFile> Open(const std::string& path);

  InputFile file;
  bool is_text = false;
  StoredTensors tensors;  // None for a text file.
};

TensorTypes TypesOf(const StoredTensors& tensors);

// A data file as the batches of one plan. Rows are taken in order and wrap around. A text file's
// rows are consecutive windows of its bytes, as long as the model's sequence.
class Dataset {
 public:
  // Checks names, shapes and types. `plan` must outlive the result.
  static absl::StatusOr<Dataset> Create(DataFile data, const proto::Plan& plan);

  int64_t rows() const { return rows_; }

  // Checks the indices and labels in the rows that the first `steps` batches use.
  absl::Status CheckValues(int64_t steps) const;

  // The batch of a step, counted from 0, by input name and in the file's own types.
  absl::StatusOr<NamedTensors> ReadBatch(int64_t step) const;

 private:
  // Where the rows of one input lie. They follow each other without gaps.
  struct Column {
    const proto::Input* input = nullptr;
    std::string name;  // For messages.
    DType dtype = DType::kUInt8;
    int64_t offset = 0;
  };

  Dataset(InputFile file, const proto::Plan& plan) : file_(std::move(file)), plan_(&plan) {}

  absl::Status FindTensorColumns(const StoredTensors& tensors);
  absl::Status FindTextColumns();
  absl::Status CheckColumn(const Column& column, int64_t rows) const;
  absl::StatusOr<Tensor> ReadRows(const Column& column, int64_t first_row, int64_t count) const;

  InputFile file_;
  const proto::Plan* plan_;
  std::vector<Column> columns_;
  int64_t rows_ = 0;
};

// The input that the labels of a batch merely repeat, apart from those that are -100. A model
// learns nothing from such labels unless the loss shifts them.
std::optional<std::string> FindInputEqualToLabels(const NamedTensors& batch);

}  // namespace pipeshard
