// Compiles again for a running job: for batches of another shape, or for the hosts that remain.
#pragma once

#include <memory>

#include "pipeshard/compiler/search/estimator.h"
#include "pipeshard/compiler/step.h"
#include "pipeshard/plan/query/plan_source.h"

namespace pipeshard {

// What a compilation was given, and what it chose.
struct Compilation {
  Workload workload;
  VirtualMesh mesh;
  Parallelism given;
  proto::Plan job;  // From DescribeJob.
  Candidate chosen;
};

// It copies the model, which its owner may go on to change.
std::shared_ptr<const PlanSource> SourceOf(Compilation compilation);

}  // namespace pipeshard
