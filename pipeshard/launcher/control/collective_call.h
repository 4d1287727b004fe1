#pragma once

#include <map>
#include <vector>

#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/job_communicator.h"
#include "pipeshard/plan/group_collective.h"

namespace pipeshard {

// The stages that a job's communicator spans.
struct MeshSpan {
  int communicator = 0;  // Counts a job's spans from 0.
  std::vector<int> stages;
  std::vector<GroupRank> ranks;
};

// One batch of collectives on its way through the workers.
class CollectiveCall {
 public:
  // Refuses a bad batch without calling a worker. `span` must outlive the result.
  static absl::StatusOr<CollectiveCall> Create(const proto::Plan& plan, const MeshSpan& span,
                                               absl::Span<const JobCollective> batch);

  // After an error, the workers may be out of step.
  absl::StatusOr<std::vector<RankResults>> Run(PhysicalMeshGroup& group) const;

 private:
  explicit CollectiveCall(const MeshSpan& span) : span_(&span) {}

  absl::Status Describe(const proto::Plan& plan, const JobCollective& given);
  void AddInputs(absl::Span<const JobCollective> batch);
  TensorType ResultType(int index, int rank) const;

  const MeshSpan* span_;
  GroupCollectives batch_;
  std::vector<Shape> input_shapes_;                           // The root's, by collective.
  std::map<int, proto::PrepareCollectivesRequest> requests_;  // By host.
};

}  // namespace pipeshard
