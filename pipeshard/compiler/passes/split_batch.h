// Microbatching and data parallelism are one split of the batch factor: first over time, and then
// over a mesh's devices. After this pass, a value that is not replicated exists once for each
// microbatch and device, and an accumulation stands wherever a partial value is needed whole.
#pragma once

#include <array>
#include <cstdint>

#include "pipeshard/compiler/module.h"

namespace pipeshard {

// Fails, naming the op, if the rows of the batch depend on each other.
absl::StatusOr<Module> SplitBatch(const Module& step, int64_t batch);

// The same form for any model, but true only for one microbatch on one device.
Module KeepBatchWhole(const Module& step);

inline bool IsPerMicrobatch(const Module& module, int value) {
  return !module.value(value).layout.IsReplicated();
}

// The rows that one device has of one microbatch.
struct BatchTile {
  std::array<int64_t, 2> grid = {1, 1};  // Microbatches and devices.
  std::array<int64_t, 2> position = {0, 0};

  Interval Rows(int64_t batch) const;
  TensorType TypeOf(const ValueInfo& value) const;
  OpTypes TypesOf(const Module& module, const Node& node) const;
};

}  // namespace pipeshard
