#pragma once

#include "pipeshard/launcher/job.h"

namespace pipeshard {

// Among the settings of a run that began from other weights than the model's.
inline constexpr const char* kGivenWeightsKey = "given-weights";

// Fills the rate, the decay and the limit that a resuming job leaves out, and has the job's own
// checkpoints record them.
LaunchOptions WithCheckpointSettings(LaunchOptions options);

}  // namespace pipeshard
