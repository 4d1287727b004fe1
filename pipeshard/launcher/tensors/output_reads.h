// Collects the outputs of inference: each distinct tile of rows from one device.
#pragma once

#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/proto/plan.pb.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

class OutputReads {
 public:
  // Refuses a plan whose outputs do not fit the workers' answers. `plan` must outlive the result.
  static absl::StatusOr<OutputReads> Create(const proto::Plan& plan);

  // Whether the outputs can be cut to those of a batch's first `rows`.
  absl::Status CheckRows(int64_t rows) const;

  // By host, with nothing but the reads.
  const std::map<int, proto::RunProgramRequest>& requests() const { return requests_; }

  // The outputs of the first `rows`, from the answers to those requests.
  absl::StatusOr<NamedTensors> Join(
      const std::map<int, const proto::RunProgramResponse*>& responses, int64_t rows) const;

 private:
  struct Read {
    int output = 0;
    Interval rows;
    int host = 0;
    int index = 0;  // Among the reads of that host.
  };

  explicit OutputReads(const proto::Plan& plan) : plan_(&plan) {}

  const proto::Plan* plan_;
  std::vector<Read> reads_;
  std::map<int, proto::RunProgramRequest> requests_;
};

}  // namespace pipeshard
