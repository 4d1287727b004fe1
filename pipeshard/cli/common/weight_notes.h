// What a run says of its weights before the first step.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::cli {

// A line on the weights that train, and one on those that do not.
std::string DescribeTrainedWeights(const proto::Plan& plan);

// For a file of --weights. It does nothing without one.
absl::Status WarnOfMissingWeights(const proto::Plan& plan, const std::string& path);

}  // namespace pipeshard::cli
