#include "pipeshard/compiler/compile.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/nothing_fits.h"
#include "pipeshard/compiler/passes/attention.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/plan_selector.h"
#include "pipeshard/compiler/recompile.h"
#include "pipeshard/compiler/search/explorer.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {
namespace {

// How often the whole search runs again, when its plans need more memory than it estimated.
constexpr int kMostRetries = 3;
// Estimates leave out the scratch of kernels, and the gaps between buffers.
constexpr double kUsualMemoryScale = 1.015;

void AddNotes(const Request& request, const VirtualMesh& mesh, const ShardingSearch& search,
              const Pipeline& pipeline, proto::Plan& plan) {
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
  if (plan.meshes_size() == 1 && plan.stages_size() > 2 && mesh.size() > 1 && request.meshes == 0) {
    plan.add_notes(
        absl::StrCat("All ", plan.stages_size(),
                     " stages are on one mesh, since no more meshes could take equally many."));
  }
  const bool has_lone_device = std::ranges::any_of(
      plan.meshes(), [](const proto::Mesh& used) { return used.devices_size() == 1; });
  if (given.sharding && has_lone_device)
    plan.add_notes("A mesh of one device has nothing to shard over.");
  const ShardedChain& first = *pipeline.meshes.front().sharding;
  const int64_t rows = first.setting.microbatch_rows;
  if (request.names_axes() && rows < first.row_devices) {
    plan.add_notes(
        absl::StrCat("A microbatch has only ", Plural(rows, "row"), ", so some devices get none."));
  }
  constexpr int64_t kLongRow = 512;
  const Node* pieces = FindAttentionInPieces(search.module());
  if (pieces != nullptr &&
      search.module().value(pieces->results[0]).type.shape.back() >= kLongRow) {
    plan.add_notes(
        absl::StrCat("The attention at '", pieces->origin.name,
                     "' stays in pieces, so its memory grows with the square of the length."));
  }
  if (!search.exact())
    plan.add_notes(
        "The graph is too wide for an exact search of shardings, so that search was bounded.");
}

// The fastest plan that fits, or else the leanest.
struct Found {
  proto::Plan job;  // What all plans of the job share.
  proto::Plan plan;
  Candidate candidate;
  double fullness = 0;
  std::string description;
};

absl::StatusOr<Request> RequestFor(const proto::Plan& job, const Step& step,
                                   const VirtualMesh& mesh, const Parallelism& given) {
  ASSIGN_OR_RETURN(Request request, Request::Check(given, step.module, step.chain, step.facts.batch,
                                                   step.splittable, mesh));
  if (absl::StrContains(job.optimizer(), NameOf(Lamb{})) && request.states.size() > 1)
    std::erase(request.states, StateSharding::kNone);
  // Forward passes alone gain nothing from recomputation, or from any schedule but the plainest.
  if (job.loss().empty()) {
    request.given.recompute = Recompute::kNone;
    const bool shares_meshes =
        request.stages > (request.meshes == 0 ? mesh.size() : request.meshes);
    request.given.schedule =
        given.schedule.value_or(shares_meshes ? Schedule::kInterleaved : Schedule::k1F1B);
  }
  return request;
}

absl::Status CheckHasSequence(const Module& module, const OptionFinder& finder,
                              const Parallelism& given) {
  if (finder.most_context() > 0 || !ShardingsOf(given).contains(Sharding::kContext))
    return absl::OkStatus();
  const Node* pieces = FindAttentionInPieces(module);
  return InvalidArgument(
      "cannot shard the context: the sequence is found by attention over several queries, and ",
      pieces == nullptr
          ? "the model has no attention of that kind"
          : absl::StrCat("that at '", pieces->origin.name,
                         "' stays in pieces; call scaled_dot_product_attention there"));
}

// It finds the places of the step's chain too.
absl::StatusOr<Found> Search(const Workload& workload, const VirtualMesh& mesh,
                             const Parallelism& given, Step& step) {
  const proto::Plan job = DescribeJob(workload, mesh.cluster());
  ASSIGN_OR_RETURN(const Request request, RequestFor(job, step, mesh, given));
  const int least_stages = 2 * std::max(request.meshes, 1);
  FindPlaces(step.module, request.stages.value_or(least_stages), request.cuts, step.chain);
  const Chain& chain = step.chain;
  ASSIGN_OR_RETURN(const OptionFinder finder,
                   OptionFinder::Create(step.module, chain, request.given));
  RETURN_IF_ERROR(CheckHasSequence(step.module, finder, given));
  if (ShardingsOf(given).contains(Sharding::kExpert) && finder.CountExperts() == 0)
    return InvalidArgument("cannot shard the experts: the model has no mixture of several");
  ASSIGN_OR_RETURN(const MeshAssignments assignments,
                   MeshAssignments::Create(request, mesh,
                                           {static_cast<int>(chain.places.size()) - 1,
                                            finder.most_context(), finder.CountExperts()}));
  ShardingSearch search(step.module, chain, finder, step.facts);
  Estimator estimator(chain, mesh, request, search);
  Explorer explorer(mesh, request, assignments, search, estimator);
  PlanSelector selector(step.module, chain, search, estimator, mesh.cluster(), job);

  double memory_scale = kUsualMemoryScale;
  for (int retry = 0; retry <= kMostRetries; ++retry) {
    const std::vector<Estimate> estimates = explorer.Explore(memory_scale);
    if (estimates.empty())
      return InvalidArgument("no logical mesh can shard the named values as they were given");
    selector.Consider(estimates);
    if (selector.best().fullness <= 1 && selector.CanAfford(selector.best().estimate))
      selector.Consider(explorer.Resume(selector.best().plan.predicted_step_seconds()));
    LoweredPlan& best = selector.best();
    if (best.fullness <= 1) {
      selector.AddRunnersUp(estimates);
      AddNotes(request, mesh, search, best.estimate.pipeline, best.plan);
    }
    if (best.fullness <= 1 || !estimates[0].fits()) break;
    memory_scale *= std::max(best.fullness, 1.1);
  }
  LoweredPlan& best = selector.best();
  return Found{job, std::move(best.plan), best.estimate.candidate, best.fullness,
               best.estimate.pipeline.Describe(chain)};
}

// With further hosts like the last.
absl::StatusOr<VirtualMesh> Grown(Cluster cluster, size_t hosts) {
  cluster.devices_per_host.resize(hosts, int{cluster.devices_per_host.back()});
  if (!cluster.device_of_host.empty())
    cluster.device_of_host.resize(hosts, DeviceSpec(cluster.device_of_host.back()));
  return VirtualMesh::Create(cluster);
}

// Plans the job without its layout flags, and then on ever more hosts. Says with what it fits, or
// nothing.
std::string FindCure(const Workload& workload, const VirtualMesh& mesh, const Parallelism& given,
                     double fullness, Step& step) {
  constexpr int kMostTries = 3;
  constexpr double kRoom = 1.1;  // A job that barely fits takes longest to plan.
  constexpr double kLeastGrowth = 1.25;
  constexpr double kMostGrowth = 4;
  const bool has_flags = given != Parallelism();
  const size_t own_hosts = mesh.cluster().devices_per_host.size();
  size_t hosts = own_hosts;
  for (int trial = 0; trial < kMostTries; ++trial) {
    if (trial > 0 || !has_flags)
      hosts = static_cast<size_t>(std::ceil(
          static_cast<double>(hosts) * std::clamp(kRoom * fullness, kLeastGrowth, kMostGrowth)));
    const absl::StatusOr<VirtualMesh> larger = Grown(mesh.cluster(), hosts);
    const absl::StatusOr<Found> found =
        larger.ok() ? Search(workload, *larger, {}, step) : larger.status();
    if (!found.ok()) break;
    fullness = found->fullness;
    if (fullness > 1) continue;
    return absl::StrCat(
        hosts == own_hosts ? "on these devices" : absl::StrCat("on ", hosts, " such hosts"),
        has_flags ? " if the layout is left to the planner" : "");
  }
  return "";
}

absl::StatusOr<Plan> PlanWorkload(const Workload& workload, const VirtualMesh& mesh,
                                  const Parallelism& given) {
  ASSIGN_OR_RETURN(Step step, BuildStep(workload, mesh, {given}));
  ASSIGN_OR_RETURN(Found found, Search(workload, mesh, given, step));
  if (found.fullness > 1)
    return NothingFits(found.plan, found.description, given,
                       FindCure(workload, mesh, given, found.fullness, step));
  found.plan.set_needs_whole_batches(step.needs_whole_batches);
  ASSIGN_OR_RETURN(Plan plan, PlanAccess::Create(std::move(found.plan)));
  PlanAccess::SetSource(plan,
                        SourceOf({workload, mesh, given, found.job, std::move(found.candidate)}));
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
