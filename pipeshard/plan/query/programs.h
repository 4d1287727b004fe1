// The program that a plan runs for each batch, and where its outputs lie. Each function expects a
// well-formed plan.
#pragma once

#include <cstdint>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

// The most data in one call to a worker, or in its answer. Protobuf's limit is 2 GiB.
inline constexpr int64_t kMaxCallBytes = int64_t{2000} << 20;

// The program that runs for each batch: "train", or else "infer".
inline const proto::Program& ProgramOfSteps(const proto::Plan& plan) {
  const proto::Program* train = FindProgram(plan, kTrainProgram);
  return train != nullptr ? *train : *FindProgram(plan, kInferProgram);
}

// A scalar has one row.
inline int64_t OutputRows(const proto::Output& output) {
  return output.shape().empty() ? 1 : output.shape(0);
}

int64_t OutputRowBytes(const proto::Output& output);

// The rows of its output that the device at `position` has.
Interval YieldRows(const proto::Plan& plan, const proto::Yield& yield, int position);
int64_t YieldBytes(const proto::Plan& plan, const proto::Yield& yield, int position);

}  // namespace pipeshard
