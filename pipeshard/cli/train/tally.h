#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/base/stopwatch.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

// What the steps of a run add up to. It warns of those that were skipped: the first few that were
// not finite get a line each, and later ones share a line now and then.
class Tally {
 public:
  void Add(const StepResult& result);
  // Warns of the skipped steps that no line has covered yet.
  void FlushWarnings();

  // A run may end before the job's own limit of non-finite steps, and still have learnt nothing.
  absl::Status CheckLearnt() const;
  std::string ToString() const;

 private:
  void AddNonFinite(int64_t step);

  int64_t steps_ = 0;
  int64_t unlabelled_steps_ = 0;
  int64_t non_finite_steps_ = 0;
  double seconds_ = 0;
  std::optional<double> first_loss_;
  double last_loss_ = 0;

  int64_t untold_steps_ = 0;
  int64_t first_untold_ = 0;
  int64_t last_untold_ = 0;
  Stopwatch since_warning_;
};

}  // namespace pipeshard::cli
