#pragma once

#include <optional>
#include <vector>

#include "pipeshard/launcher/job.h"

namespace pipeshard {

// Tells whether a job's weights are ruined. A bad loss alone does not, since rows can be bad and no
// step tests the last update. So the weights are tried on batches that they once managed.
class DivergenceCheck {
 public:
  void Add(const StepResult& result, std::vector<NamedTensors> batches);

  // These give kAborted if the job has diverged. The first costs nothing.
  static absl::Status CheckFiniteSteps(const Job& job);
  // For an idle job, at the cost of a forward pass. A loss that is huge but finite counts if a step
  // has shown it, or with `is_strict` even if only the last update has caused it.
  absl::Status CheckWeights(Job& job, bool is_strict) const;

 private:
  struct Update {
    StepResult result;
    std::vector<NamedTensors> batches;
  };

  // Of the steps that were not skipped.
  std::optional<Update> first_;
  std::optional<Update> last_;
};

}  // namespace pipeshard
