#include "pipeshard/cli/common/launch.h"

#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"

namespace pipeshard::cli {

absl::StatusOr<Job> LaunchAndAnnounce(const Plan& plan, LaunchOptions options) {
  options.worker_program = ResolvePath("/proc/self/exe");
  options.cancel = &CatchInterrupts();
  ASSIGN_OR_RETURN(Job job, Launch(plan, options));
  PrintNote(plan.Summary());
  PrintNotes(job);
  return job;
}

void PrintNotes(const Job& job) {
  for (const std::string& note : job.notes()) PrintNote(absl::StrCat("note: ", note, "\n"));
}

}  // namespace pipeshard::cli
