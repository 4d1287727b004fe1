// A microbatch is a split of the batch factor over time, which is the first axis of every layout.
// After this pass, a value that is not replicated along it exists once for each microbatch, and an
// accumulation stands wherever a partial value is needed whole.
//
// Where an op mixes rows, they are *joined*: each microbatch adds its own to a whole tensor, and
// what follows runs once a step. ModuleTables::join tells whether backward passes wait for that.
#pragma once

#include "absl/status/statusor.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Fails, naming the op, if rows are joined before a further layer, or in the backward pass.
absl::StatusOr<Module> SplitBatch(const Module& step, int64_t batch);

// Whether anything in a module that SplitBatch has made is a sum over the rows.
bool SumsOverRows(const Module& split);

// The same form for any model, but true only for one microbatch, in which every value is its own
// partial sum. The rows are still followed where they can be, so that devices can split them.
Module KeepBatchWhole(const Module& step, int64_t batch);

inline bool IsPerMicrobatch(const Module& module, int value) {
  return !std::holds_alternative<Replicated>(module.value(value).layout.axis(0));
}

}  // namespace pipeshard
