#include "tests/support/planning.h"

#include <deque>

#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/partition/partition.h"
#include "pipeshard/compiler/search/mesh_assignments.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {

Planning::Planning(const Training& training, const VirtualMesh& mesh, const Parallelism& given)
    : mesh_(mesh), step_(BuildStep(training, mesh, {given}).value()) {
  request_ =
      Request::Check(given, step_.module, step_.chain, step_.facts.batch, step_.splittable, mesh)
          .value();
  FindPlaces(step_.module, given.stages.value_or(1), {}, step_.chain);
  finder_.emplace(OptionFinder::Create(step_.module, step_.chain, given).value());
  search_.emplace(step_.module, step_.chain, *finder_, step_.facts);
}

Candidate Planning::PickCandidate(std::mt19937& random) const {
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const MeshAssignments all =
      MeshAssignments::Create(*request_, mesh_,
                              {static_cast<int>(step_.chain.places.size()) - 1,
                               finder_->most_context(), finder_->CountExperts()})
          .value();
  std::vector<MeshAssignment> assignments;
  for (const MeshAssignment& division : all.divisions())
    std::ranges::move(all.Of(division), std::back_inserter(assignments));
  const MeshAssignment assignment = pick(assignments);
  const auto [schedule, stages] = pick(all.SchedulingsOf(CountMeshes(assignment)));
  Candidate candidate = {MeshesOf(assignment), schedule, stages,
                         request_->given.microbatches.value_or(1)};
  for (Candidate::Mesh& mesh : candidate.meshes) {
    mesh.state =
        pick(std::array{StateSharding::kNone, StateSharding::kZero1, StateSharding::kZero3});
  }
  return candidate;
}

proto::Plan Planning::EmptyPlan() const {
  proto::Plan plan;
  for (int devices : mesh_.cluster().devices_per_host) plan.add_devices_per_host(devices);
  plan.set_cluster(PrintCluster(mesh_.cluster()));
  return plan;
}

LoweredPlan Planning::AnyCandidate(std::mt19937& random) {
  Estimator estimator(step_.chain, mesh_, *request_, *search_);
  const proto::Plan job = EmptyPlan();
  PlanSelector selector(step_.module, step_.chain, *search_, estimator, mesh_.cluster(), job);
  selector.Consider({estimator.Complete(PickCandidate(random)).value()});
  return selector.best();
}

absl::StatusOr<Plan> Planning::Scrambled(std::mt19937& random) {
  const Candidate candidate = PickCandidate(random);
  Pipeline pipeline =
      Estimator(step_.chain, mesh_, *request_, *search_).Complete(candidate).value().pipeline;
  std::deque<ShardedChain> shardings;
  for (MeshChoice& mesh : pipeline.meshes) {
    ShardedChain& sharding = shardings.emplace_back(*mesh.sharding);
    const std::vector<int> counts = search_->OptionCounts(sharding.setting);
    for (size_t link = 0; link < counts.size(); ++link)
      sharding.options[link] = static_cast<int>(random() % counts[link]);
    mesh.sharding = &sharding;
  }
  proto::Plan plan = EmptyPlan();
  DescribePipeline(step_.module, step_.chain, pipeline, *search_, plan);
  Lower(step_.module, pipeline, Partition(step_.module, step_.chain, pipeline, *search_), plan);
  return PlanAccess::Create(std::move(plan));
}

}  // namespace pipeshard
