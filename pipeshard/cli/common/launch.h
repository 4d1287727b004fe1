// What the commands that start workers share.
#pragma once

#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

// Starts this program as the workers, lets a signal cancel the job, and prints the plan's summary
// and the job's notes.
absl::StatusOr<Job> LaunchAndAnnounce(const Plan& plan, LaunchOptions options);

}  // namespace pipeshard::cli
