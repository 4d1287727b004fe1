#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

struct LossValues {
  Value mean;
  Value count;  // Of the labels that are not ignored. Invalid if none can be.
  // The values that the loss adds up, if it is a weighted sum of their elements, apart from its
  // division by `count`.
  std::optional<std::vector<Value>> summands = {};
};

// Adds the labels and the loss of `output`. The mean is a sum that is divided once, so that it does
// not depend on how the rows are split.
absl::StatusOr<LossValues> AddLoss(Value output, const Loss& loss, int64_t batch);

// As on the command line.
const char* NameOf(const Loss& loss);

}  // namespace pipeshard
