// A microbatch is a split of the batch factor over time, which is the first axis of every layout.
// After this pass, a value that is not replicated along it exists once for each microbatch, and an
// accumulation stands wherever a partial value is needed whole.
#pragma once

#include <cstdint>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Fails, naming the op, if the rows of the batch depend on each other.
absl::StatusOr<Module> SplitBatch(const Module& step, int64_t batch);

// Whether anything in a module that SplitBatch has made is a sum over the rows.
bool SumsOverRows(const Module& split);

// The same form for any model, but true only for one microbatch.
Module KeepBatchWhole(const Module& step);

inline bool IsPerMicrobatch(const Module& module, int value) {
  return !std::holds_alternative<Replicated>(module.value(value).layout.axis(0));
}

}  // namespace pipeshard
