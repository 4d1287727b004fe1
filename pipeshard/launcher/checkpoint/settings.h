#pragma once

#include "pipeshard/launcher/job.h"

namespace pipeshard {

// Among the settings of a run that began from other weights than the model's.
inline constexpr const char* kGivenWeightsKey = "given-weights";

// Gives a resuming job what it leaves out of the rate, the decay and the limit, and the fact that
// its run began from given weights.
void InheritSettings(const CheckpointSettings& stored, LaunchOptions& options);

// Inherits the settings if the job resumes, and has the job's own checkpoints record them.
LaunchOptions WithCheckpointSettings(LaunchOptions options);

// Whether the job, or the run whose settings it has inherited, began from other weights than the
// model's.
bool HasGivenWeights(const LaunchOptions& options);

}  // namespace pipeshard
