#include "pipeshard/cli/common/launch.h"

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"

namespace pipeshard::cli {

namespace {

void PrintNotice(Notice kind, const std::string& text) {
  if (kind == Notice::kWarning) return PrintWarning(text);
  PrintNote(kind == Notice::kPlan ? text : absl::StrCat("note: ", text, "\n"));
}

}  // namespace

absl::StatusOr<Job> LaunchAndAnnounce(const Plan& plan, LaunchOptions options) {
  options.worker_program = ResolvePath("/proc/self/exe");
  options.cancel = &CatchInterrupts();
  options.log = PrintNotice;
  ASSIGN_OR_RETURN(Job job, Launch(plan, options));
  PrintNotice(Notice::kPlan, job.plan().Summary());
  for (const std::string& note : job.notes()) PrintNotice(Notice::kNote, note);
  return job;
}

}  // namespace pipeshard::cli
