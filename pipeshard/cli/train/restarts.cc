#include "pipeshard/cli/train/restarts.h"

#include <utility>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/cli/common/launch.h"

namespace pipeshard::cli {
namespace {

struct LooserLayout {
  const char* dropped;
  Parallelism rest;
};

std::vector<LooserLayout> LooserLayouts(const Parallelism& given) {
  std::vector<LooserLayout> layouts;
  if (given.stages) {
    layouts.push_back({"--stages", given});
    layouts.back().rest.stages.reset();
  }
  if (given.microbatches || given.schedule || given.sharding || given.recompute) {
    layouts.push_back({"the layout flags", {}});
  }
  return layouts;
}

}  // namespace

Recompiler RelaxingRecompiler(LayoutCompiler compile, Parallelism given) {
  return [compile = std::move(compile), given = std::move(given)](const Cluster& remaining) {
    const std::string hosts = Plural(std::ssize(remaining.devices_per_host), "host");
    PrintNote(absl::StrCat("note: compiling again for the remaining ", hosts, "\n"));
    absl::StatusOr<Plan> plan = compile(remaining, given);
    for (const LooserLayout& looser : LooserLayouts(given)) {
      if (!absl::IsInvalidArgument(plan.status())) break;
      PrintWarning(
          absl::StrCat("dropping ", looser.dropped, " for ", hosts, ": ", plan.status().message()));
      plan = compile(remaining, looser.rest);
    }
    return plan;
  };
}

bool Restarts::AreDue() const { return used_ < limit_ && job_.CanRecover() && !IsInterrupted(); }

absl::Status Restarts::Recover(absl::Status cause) {
  const std::string summary = job_.plan().Summary();
  while (!cause.ok() && AreDue()) {
    PrintWarning(cause.message());
    PrintNote(absl::StrCat("note: restart ", ++used_, " of ", limit_, "\n"));
    cause = job_.Recover(recompile_);
  }
  if (absl::IsCancelled(cause)) return cause;
  // The input was good enough to start with, so whatever refuses it now is a failure of the run.
  if (!cause.ok())
    return Explain(absl::UnavailableError(
        absl::StrCat(used_ > 0 ? "the restart failed: " : "", cause.message())));
  if (job_.plan().Summary() != summary) PrintNote(job_.plan().Summary());
  PrintNotes(job_);
  PrintNote(job_.steps() > 0
                ? absl::StrCat("note: going on from the checkpoint of step ", job_.steps(), "\n")
                : "note: going on from the start\n");
  return absl::OkStatus();
}

absl::Status Restarts::Explain(const absl::Status& failure) const {
  if (limit_ == 0 || used_ < limit_ || !job_.CanRecover()) return failure;
  return {failure.code(),
          absl::StrCat(failure.message(), "\n--max-restarts ", limit_, " is used up")};
}

}  // namespace pipeshard::cli
