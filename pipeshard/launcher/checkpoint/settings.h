#pragma once

#include "pipeshard/launcher/job.h"

namespace pipeshard {

// Fills the rate, the decay and the limit that a resuming job leaves out, and has the job's own
// checkpoints record them.
LaunchOptions WithCheckpointSettings(LaunchOptions options);

}  // namespace pipeshard
