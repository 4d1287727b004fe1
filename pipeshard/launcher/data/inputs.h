// Matches the tensors of a batch or of a data file to a plan's inputs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// A tensor of the right type and shape for each of a plan's inputs, in their order.
using InputValues = std::vector<Tensor>;

using TensorTypes = std::map<std::string, TensorType>;

// An input that is not a setting, and the tensor that fills it.
struct MatchedInput {
  int input = 0;
  std::string tensor;
};

// Finds each input's tensor, and reports all that are missing or misshapen at once. The tensors
// must have `rows` rows or, without that, any equal number of them. Other tensors are left alone.
absl::StatusOr<std::vector<MatchedInput>> MatchInputs(const proto::Plan& plan,
                                                      const TensorTypes& offered,
                                                      std::optional<int64_t> rows);

// `rows` in the input's type. Floats become integers or bools only if each is exactly one.
absl::StatusOr<Tensor> ConvertRows(const proto::Input& input, const std::string& name, Tensor rows,
                                   int64_t first_row);

// Refuses an index or a label that `input` cannot take. `rows` has the input's type, and holds the
// tensor called `name` from `first_row` on.
absl::Status CheckRange(const proto::Input& input, const std::string& name, const Tensor& rows,
                        int64_t first_row);

// The values of the plan's settings, by name. One that is not `given` has the plan's default.
using Settings = std::map<std::string, double>;
Settings CompleteSettings(const proto::Plan& plan, Settings given);

// The settings as tensors. The other inputs are empty.
InputValues SettingValues(const proto::Plan& plan, const Settings& settings);

// Checks and converts a batch, and puts it into `values`.
absl::Status AddBatch(const proto::Plan& plan, const NamedTensors& batch, InputValues& values);

// The same for a batch that may lack rows, which are filled with its last one. Returns its own
// rows.
absl::StatusOr<int64_t> AddShortBatch(const proto::Plan& plan, const NamedTensors& batch,
                                      InputValues& values);

// "'a' int64[4,8], 'b' float32[4]", or "no tensor".
std::string DescribeTensors(const TensorTypes& tensors);

}  // namespace pipeshard
