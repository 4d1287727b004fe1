#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// One whole training step for one device: the model, its loss, the gradients and the updates. The
// outputs are the scalars that a job reports. With `fuses_attention`, attention keeps what the
// gradient of a GPU's fused kernels needs. `accumulates` is as for AddUpdate.
absl::StatusOr<Module> BuildTrainingStep(const Training& training, bool fuses_attention = false,
                                         bool accumulates = false, bool skips_dead_rows = true);

// Tells the launcher what an input that is used as an index may hold, so that it finds bad data
// before it starts a worker.
void NoteIndexRanges(Module& module);

// The first dimension of the inputs, which must agree.
absl::StatusOr<int64_t> BatchOf(const Module& module);

}  // namespace pipeshard
