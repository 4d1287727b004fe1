// What every compilation does before it chooses a layout.
#pragma once

#include <variant>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/passes/chain.h"
#include "pipeshard/compiler/sharding/prices.h"

namespace pipeshard {

using Workload = std::variant<Training, Inference>;

Graph& ModelOf(Workload& workload);

// A whole step for one device, with its batch split over time and its precision set.
struct Step {
  Module module;
  Chain chain;  // Without places.
  StepFacts facts;
  absl::Status splittable;  // Why the batch's rows cannot be parted, if they cannot.
  bool needs_whole_batches = false;
};

struct StepOptions {
  const Parallelism& given;
  bool accumulates = false;            // As in BatchForm.
  const proto::Plan* first = nullptr;  // The plan that has placed the state, if there is one.
};

absl::StatusOr<Step> BuildStep(const Workload& workload, const VirtualMesh& mesh,
                               const StepOptions& options);

// The fields that all plans of the job share.
proto::Plan DescribeJob(const Workload& workload, const Cluster& cluster);

}  // namespace pipeshard
