#include "pipeshard/compiler/compile.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/plan_selector.h"
#include "pipeshard/compiler/recompile.h"
#include "pipeshard/compiler/search/explorer.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {
namespace {

// How often the whole search runs again, when its plans need more memory than it estimated.
constexpr int kMostRetries = 3;

void AddNotes(const Request& request, const VirtualMesh& mesh, const ShardingSearch& search,
              proto::Plan& plan) {
  int idle = mesh.size();
  for (const proto::Mesh& used : plan.meshes()) idle -= used.devices_size();
  if (idle > 0) {
    plan.add_notes(absl::StrCat("It leaves ", Plural(idle, "device"), " idle, since ",
                                request.given.meshes.empty()
                                    ? "no plan with more was predicted to be faster."
                                    : "the given meshes take no more."));
  }
  if (!request.splittable.ok() && request.batch > 1 && request.given.microbatches != 1) {
    plan.add_notes(
        absl::StrCat("There is one microbatch, since ", request.splittable.message(), "."));
  }
  if (request.joins() && plan.microbatches() > 1) {
    plan.add_notes(absl::StrCat("All forward passes come first, since ", request.join, "."));
  }
  const Parallelism& given = request.given;
  if (plan.meshes_size() == 1 && plan.stages_size() > 2 && mesh.size() > 1 &&
      given.meshes.empty()) {
    plan.add_notes(
        absl::StrCat("All ", plan.stages_size(),
                     " stages are on one mesh, since no more meshes could take equally many."));
  }
  const bool has_lone_device = std::ranges::any_of(
      plan.meshes(), [](const proto::Mesh& used) { return used.devices_size() == 1; });
  if (given.sharding && has_lone_device)
    plan.add_notes("A mesh of one device has nothing to shard over.");
  const int64_t rows = CeilDiv(request.batch, plan.microbatches());
  if (request.SplitsOnlyRows(0) &&
      rows < plan.meshes(0).devices_size() / plan.meshes(0).columns()) {
    plan.add_notes(
        absl::StrCat("A microbatch has only ", Plural(rows, "row"), ", so some devices get none."));
  }
  if (!search.exact())
    plan.add_notes(
        "The graph is too wide for an exact search of shardings, so that search was bounded.");
}

struct Found {
  proto::Plan plan;
  Candidate candidate;
};

absl::StatusOr<Found> Search(const proto::Plan& job, const Step& step, const Request& request,
                             const VirtualMesh& mesh) {
  const Chain& chain = step.chain;
  ASSIGN_OR_RETURN(const std::vector<MeshAssignment> assignments,
                   MeshAssignmentsFor(request, mesh, static_cast<int>(chain.places.size()) - 1));
  ASSIGN_OR_RETURN(const OptionFinder finder,
                   OptionFinder::Create(step.module, chain, request.given));
  ShardingSearch search(step.module, chain, finder, step.facts);
  Estimator estimator(chain, mesh, request, search);
  Explorer explorer(mesh, request, search, estimator);
  PlanSelector selector(step.module, chain, search, estimator, mesh.cluster(), job);

  double memory_scale = 1;
  for (int retry = 0; retry <= kMostRetries; ++retry) {
    const std::vector<Estimate> estimates = explorer.Explore(assignments, memory_scale);
    if (estimates.empty())
      return InvalidArgument("no logical mesh can shard the named values as they were given");
    selector.Consider(estimates);
    LoweredPlan& best = selector.best();
    if (best.fullness <= 1) {
      selector.AddRunnersUp(estimates);
      AddNotes(request, mesh, search, best.plan);
      return Found{std::move(best.plan), best.estimate.candidate};
    }
    if (!estimates[0].fits()) break;
    memory_scale *= std::max(best.fullness, 1.1);
  }
  return NothingFits(selector.best().plan, selector.best().estimate.pipeline.Describe(chain),
                     request.given);
}

absl::StatusOr<Plan> PlanWorkload(const Workload& workload, const VirtualMesh& mesh,
                                  const Parallelism& given) {
  ASSIGN_OR_RETURN(Step step, BuildStep(workload, mesh, {given}));
  const proto::Plan job = DescribeJob(workload, mesh.cluster());
  ASSIGN_OR_RETURN(Request request, Request::Check(given, step.module, step.chain, step.facts.batch,
                                                   step.splittable, mesh));
  if (absl::StrContains(job.optimizer(), NameOf(Lamb{})) && request.states.size() > 1)
    std::erase(request.states, StateSharding::kNone);
  // Forward passes alone gain nothing from recomputation, or from any schedule but the plainest.
  if (job.loss().empty()) {
    request.given.recompute = Recompute::kNone;
    const bool shares_meshes =
        request.stages > (given.meshes.empty() ? mesh.size() : std::ssize(given.meshes));
    request.given.schedule =
        given.schedule.value_or(shares_meshes ? Schedule::kInterleaved : Schedule::k1F1B);
  }
  const int least_stages = 2 * std::max(static_cast<int>(given.meshes.size()), 1);
  FindPlaces(step.module, request.stages.value_or(least_stages), request.cuts, step.chain);
  ASSIGN_OR_RETURN(Found found, Search(job, step, request, mesh));
  found.plan.set_needs_whole_batches(step.needs_whole_batches);
  ASSIGN_OR_RETURN(Plan plan, PlanAccess::Create(std::move(found.plan)));
  PlanAccess::SetSource(plan, SourceOf({workload, mesh, given, job, std::move(found.candidate)}));
  return plan;
}

}  // namespace

absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism) {
  return PlanWorkload(training, mesh, parallelism);
}

absl::StatusOr<Plan> CompileInference(const Inference& inference, const VirtualMesh& mesh,
                                      const Parallelism& parallelism) {
  if (parallelism.recompute == Recompute::kAll)
    return InvalidArgument("inference has no backward pass, so there is nothing to recompute");
  if (parallelism.schedule && SplitsBackward(*parallelism.schedule)) {
    return InvalidArgument("a zero-bubble schedule needs a backward pass, and inference has none");
  }
  return PlanWorkload(inference, mesh, parallelism);
}

}  // namespace pipeshard
