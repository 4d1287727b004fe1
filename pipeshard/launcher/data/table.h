#pragma once

#include <string>
#include <vector>

#include "pipeshard/launcher/data/file.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// One data file as rows of a plan's inputs. The rows of flat tokens are consecutive windows, as
// long as the model's sequence.
class DataTable {
 public:
  // Checks names, shapes and types. `plan` must outlive the result.
  static absl::StatusOr<DataTable> Create(DataFile file, const proto::Plan& plan);

  int64_t rows() const { return rows_; }

  // Converts `count` rows, checks their indices and labels, and puts them from `target_row` on into
  // `target`, which has a tensor of each input's name and type.
  absl::Status Read(int64_t first_row, int64_t count, int64_t target_row,
                    NamedTensors& target) const;

 private:
  // Where the rows of one input lie.
  struct Column {
    const proto::Input* input = nullptr;
    std::string name;  // For messages.
    StoredArray rows;
    // For tokens: the input's row begins at this one of the stored row. What that lacks is ignored.
    int64_t first = 0;
  };

  explicit DataTable(DataFile file) : file_(std::move(file)) {}

  absl::Status FindTensorColumns(const proto::Plan& plan);
  absl::Status FindArrayColumns(const proto::Plan& plan);
  absl::Status FindTokenColumns(const proto::Plan& plan, int64_t window);
  absl::Status CheckVocabulary(const proto::Plan& plan) const;
  absl::StatusOr<Tensor> ReadStored(const StoredArray& rows, int64_t first_row,
                                    int64_t count) const;
  absl::StatusOr<Tensor> ReadColumn(const Column& column, int64_t first_row, int64_t count) const;

  DataFile file_;
  std::vector<Column> columns_;
  int64_t rows_ = 0;
  bool has_tokens_ = false;
};

}  // namespace pipeshard
