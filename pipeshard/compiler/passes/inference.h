#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// The forward pass for one device. Each output is a node of its own, and no weight trains.
absl::StatusOr<Module> BuildInferenceStep(const Inference& inference, bool skips_dead_rows = true);

// After the batch has been split: a microbatch's part of each output must be a run of its rows.
absl::Status CheckOutputsHaveRows(const Module& split, int64_t batch);

}  // namespace pipeshard
