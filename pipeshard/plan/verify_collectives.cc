#include <vector>

#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/task_access.h"
#include "pipeshard/plan/verify.h"
#include "pipeshard/plan/verify_support.h"

namespace pipeshard {
namespace {

bool Overlaps(const IntervalSet& set, Interval bytes) {
  return bytes.size() > 0 && set.Missing(bytes) != std::vector{bytes};
}

// The collectives of a batch run together, so none may touch what another writes.
absl::Status CheckBatches(const proto::Task& task) {
  TaskAccess batch;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const proto::Kernel& kernel = task.kernels(i);
    if (!kernel.has_collective()) continue;
    if (!kernel.collective().joins_previous()) {
      batch.clear();
    } else if (i == 0 || !task.kernels(i - 1).has_collective()) {
      return InvalidArgument("a collective joins a batch that does not exist");
    }
    const proto::View& input = kernel.inputs(0);
    const proto::View& output = kernel.outputs(0);
    if (Overlaps(batch[input.slot()].writes, ByteRange(input)) ||
        Overlaps(batch[output.slot()].writes, ByteRange(output)) ||
        Overlaps(batch[output.slot()].needs, ByteRange(output))) {
      return InvalidArgument("two collectives in one batch overlap");
    }
    batch[input.slot()].needs.Add(ByteRange(input));
    batch[output.slot()].writes.Add(ByteRange(output));
  }
  return absl::OkStatus();
}

// Partners must have equal signatures.
std::vector<std::string> SignaturesOf(const proto::Task& task) {
  std::vector<std::string> signatures;
  for (const proto::Kernel& kernel : task.kernels()) {
    if (!kernel.has_collective()) continue;
    signatures.push_back(kernel.collective().SerializeAsString() +
                         TypeOf(kernel.inputs(0)).ToString());
  }
  return signatures;
}

}  // namespace

absl::Status VerifyCollectives(const proto::Plan& plan) {
  std::vector<std::vector<std::string>> signatures;
  for (const proto::Task& task : plan.tasks()) {
    RETURN_IF_ERROR(CheckBatches(task));
    signatures.push_back(SignaturesOf(task));
  }
  for (const proto::TaskSet& set : plan.task_sets()) {
    for (int task : set.tasks()) {
      if (!HasIndex(signatures, task) || signatures[task] != signatures[set.tasks(0)]) {
        return InvalidArgument("task '", set.name(),
                               "' would deadlock: its devices disagree on their collectives");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
