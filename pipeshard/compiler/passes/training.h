#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/module.h"

namespace pipeshard {

// One whole training step for one device: the model, its loss, the gradients and the updates. The
// outputs are the scalars that a job reports.
absl::StatusOr<Module> BuildTrainingStep(const Training& training);

// The first dimension of the inputs, which must agree.
absl::StatusOr<int64_t> BatchOf(const Module& module);

}  // namespace pipeshard
