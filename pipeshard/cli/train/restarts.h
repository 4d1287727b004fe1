// What --max-restarts does.
#pragma once

#include <functional>
#include <utility>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

using LayoutCompiler = std::function<absl::StatusOr<Plan>(const Cluster&, const Parallelism&)>;

// Keeps the user's layout flags if they fit the remaining hosts. Otherwise it warns, and leaves the
// stages to the compiler, or at last the whole layout: none of them changes the results.
Recompiler RelaxingRecompiler(LayoutCompiler compile, Parallelism given);

// Recovers a job a limited number of times, and tells the user. The job must outlive it.
class Restarts {
 public:
  Restarts(Job& job, int limit, Recompiler recompile)
      : job_(job), limit_(limit), recompile_(std::move(recompile)) {}

  // Whether the job has lost a worker, or is about to, and is to go on.
  bool AreDue() const;
  // Tries until the job runs or no restart is left. It warns of `cause` first.
  absl::Status Recover(absl::Status cause);
  // The error with which the command ends, with a line on why a lost worker was not replaced.
  absl::Status Explain(const absl::Status& failure) const;

 private:
  Job& job_;
  const int limit_;
  const Recompiler recompile_;
  int used_ = 0;
};

}  // namespace pipeshard::cli
