#include "tests/support/planning.h"

#include <deque>

#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/partition/partition.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/compiler/search/mesh_assignments.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {

Planning::Planning(const Training& training, const VirtualMesh& mesh, const Parallelism& given)
    : mesh_(mesh) {
  const Module step = BuildTrainingStep(training).value();
  facts_.batch = BatchOf(step).value();
  const absl::StatusOr<Module> split = SplitBatch(step, facts_.batch);
  module_ = SetPrecision(split.ok() ? *split : KeepBatchWhole(step), training.precision);
  chain_ = ChainOf(module_);
  request_ = Request::Check(given, module_, chain_, facts_.batch, split.status(), mesh).value();
  FindPlaces(module_, given.stages.value_or(1), {}, chain_);
  finder_.emplace(OptionFinder::Create(module_, chain_, given).value());
  search_.emplace(module_, chain_, *finder_, facts_);
}

absl::StatusOr<Plan> Planning::Scrambled(std::mt19937& random) {
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  ASSIGN_OR_RETURN(
      const auto assignments,
      MeshAssignmentsFor(*request_, mesh_, static_cast<int>(chain_.places.size()) - 1));
  const MeshAssignment assignment = pick(assignments);
  const auto [schedule, stages] = pick(assignment.schedulings);
  Candidate candidate = {assignment.meshes, schedule, stages,
                         request_->given.microbatches.value_or(1)};
  for (Candidate::Mesh& mesh : candidate.meshes) {
    mesh.state =
        pick(std::array{StateSharding::kNone, StateSharding::kZero1, StateSharding::kZero3});
  }
  Pipeline pipeline =
      Estimator(chain_, mesh_, *request_, *search_).Complete(candidate).value().pipeline;
  std::deque<ShardedChain> shardings;
  for (MeshChoice& mesh : pipeline.meshes) {
    ShardedChain& sharding = shardings.emplace_back(*mesh.sharding);
    const std::vector<int> counts = search_->OptionCounts(sharding.setting);
    for (size_t link = 0; link < counts.size(); ++link)
      sharding.options[link] = static_cast<int>(random() % counts[link]);
    mesh.sharding = &sharding;
  }
  proto::Plan plan;
  for (int devices : mesh_.cluster().devices_per_host) plan.add_devices_per_host(devices);
  plan.set_cluster(PrintCluster(mesh_.cluster()));
  DescribePipeline(module_, chain_, pipeline, *search_, plan);
  Lower(module_, pipeline, Partition(module_, chain_, pipeline, *search_), plan);
  return PlanAccess::Create(std::move(plan));
}

}  // namespace pipeshard
