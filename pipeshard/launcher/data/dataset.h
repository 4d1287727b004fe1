// Data files as the batches of one plan. They are read a batch at a time.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/launcher/data/table.h"

namespace pipeshard {

// The rows of the files, one file after another. Reading checks indices and labels, and gives a
// tensor of each input's name and type. Thread-safe.
class Dataset {
 public:
  // Checks names, shapes and types. `plan` must outlive the result. With `shuffle_seed`, each pass
  // of ReadBatch has a new order.
  static absl::StatusOr<Dataset> Create(std::vector<DataFile> files, const proto::Plan& plan,
                                        std::optional<uint32_t> shuffle_seed = {});

  int64_t rows() const { return ends_.back(); }
  // That cover the rows once. The last may be short.
  int64_t batches() const;

  // Reads the rows that the first `steps` batches may use, up to a few million values, so that most
  // bad data is refused before a worker starts.
  absl::Status CheckFirstRows(int64_t steps) const;

  // The batch of a training step, counted from 0. Rows wrap around.
  absl::StatusOr<NamedTensors> ReadBatch(int64_t step) const;
  // One of batches(), in the files' order and without wrapping.
  absl::StatusOr<NamedTensors> ReadBatchOfOnePass(int64_t index) const;

  // Tells the data and its order from others, by a sample of about a million values. It does not
  // depend on the files' names or types, or on how the rows are divided among them.
  absl::StatusOr<std::map<std::string, std::string>> Identity() const;

  // The input that the labels of the first rows merely repeat, apart from those that are -100. A
  // model learns nothing from such labels unless the loss shifts them.
  absl::StatusOr<std::optional<std::string>> FindInputEqualToLabels() const;

 private:
  Dataset(const proto::Plan& plan, std::optional<uint32_t> shuffle_seed)
      : plan_(&plan), shuffle_seed_(shuffle_seed) {}

  NamedTensors Allocate(int64_t count) const;
  // How many rows have that many values; at least one.
  int64_t RowsWith(int64_t values) const;
  absl::Status ReadInto(int64_t first_row, int64_t count, int64_t target_row,
                        NamedTensors& target) const;
  // Stops at the last row.
  absl::StatusOr<NamedTensors> ReadUpTo(int64_t first_row, int64_t count) const;

  const proto::Plan* plan_;
  std::optional<uint32_t> shuffle_seed_;
  std::vector<DataTable> tables_;
  std::vector<int64_t> ends_;  // By table: its rows and those before it.
};

}  // namespace pipeshard
