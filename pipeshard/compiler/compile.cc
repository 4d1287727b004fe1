#include "pipeshard/compiler/compile.h"

#include <algorithm>

#include "pipeshard/base/units.h"
#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/finalists.h"
#include "pipeshard/compiler/passes/loss.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/compiler/search/explorer.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/plan_access.h"

namespace pipeshard {
namespace {

// How often the whole search runs again, when its plans need more memory than it estimated.
constexpr int kMostRetries = 3;

proto::Plan DescribeJob(const Training& training, const Cluster& cluster) {
  const ModuleTables& model = ModuleOf(training.model).tables();
  proto::Plan plan;
  plan.set_model_path(model.model_path);
  plan.set_model_fingerprint(model.model_fingerprint);
  plan.set_loss(NameOf(training.loss));
  plan.set_optimizer(NameOf(training.optimizer));
  plan.set_precision(NameOf(training.precision));
  for (int devices : cluster.devices_per_host) plan.add_devices_per_host(devices);
  plan.set_cluster(PrintCluster(cluster));
  return plan;
}

StepFacts FactsOfStep(const Module& step, int64_t batch) {
  double weights = 0;
  double moments = 0;
  for (const StateEntry& state : step.tables().state) {
    const auto bytes = static_cast<double>(step.value(state.value).type.bytes());
    if (state.description.kind() == proto::State::TRAINED_WEIGHT) weights += bytes;
    if (state.description.kind() == proto::State::OPTIMIZER) moments += bytes;
  }
  return {batch, static_cast<int>(moments / std::max(weights, 1.0))};
}

void AddNotes(const Request& request, const VirtualMesh& mesh, const ShardingSearch& search,
              proto::Plan& plan) {
  int idle = mesh.size();
  for (const proto::Mesh& used : plan.meshes()) idle -= used.devices_size();
  if (idle > 0 && request.given.meshes.empty()) {
    plan.add_notes(absl::StrCat("It leaves ", Plural(idle, "device"),
                                " idle, since no plan with more was predicted to be faster."));
  }
  if (!request.splittable.ok() && request.batch > 1) {
    plan.add_notes(
        absl::StrCat("There is one microbatch, since ", request.splittable.message(), "."));
  }
  if (!search.exact())
    plan.add_notes(
        "The graph is too wide for an exact search of shardings, so that search was bounded.");
}

absl::StatusOr<proto::Plan> Search(const Training& training, const Module& module,
                                   const Chain& chain, const Request& request,
                                   const VirtualMesh& mesh) {
  ASSIGN_OR_RETURN(const std::vector<Outline> outlines,
                   OutlinesFor(request, mesh, static_cast<int>(chain.places.size()) - 1));
  ASSIGN_OR_RETURN(const OptionFinder finder, OptionFinder::Create(module, chain, request.given));
  const StepFacts facts = FactsOfStep(module, request.batch);
  ShardingSearch search(module, chain, finder, facts);
  Estimator estimator(chain, mesh, request, search);
  Explorer explorer(mesh, request, search, estimator);
  const proto::Plan job = DescribeJob(training, mesh.cluster());
  Finalists finalists(module, chain, search, estimator, mesh.cluster(), job);

  double memory_scale = 1;
  for (int retry = 0; retry <= kMostRetries; ++retry) {
    const std::vector<Estimate> estimates = explorer.Explore(outlines, memory_scale);
    if (estimates.empty())
      return InvalidArgument("no logical mesh can shard the named values as they were given");
    finalists.Consider(estimates);
    Finalist& best = finalists.best();
    if (best.fullness <= 1) {
      finalists.AddRunnersUp(estimates);
      AddNotes(request, mesh, search, best.plan);
      return std::move(best.plan);
    }
    if (!estimates[0].fits()) break;
    memory_scale *= std::max(best.fullness, 1.1);
  }
  return NothingFits(finalists.best().plan, finalists.best().estimate.pipeline.Describe(chain),
                     training, request.given);
}

}  // namespace

absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism) {
  ASSIGN_OR_RETURN(const Module step, BuildTrainingStep(training));
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(step));
  const absl::StatusOr<Module> split = SplitBatch(step, batch);
  const Module module =
      SetPrecision(split.ok() ? *split : KeepBatchWhole(step), training.precision);

  Chain chain = ChainOf(module);
  if (chain.size() == 0) return InvalidArgument("the loss does not depend on the data");
  ASSIGN_OR_RETURN(const Request request,
                   Request::Check(parallelism, module, chain, batch, split.status(), mesh));
  FindPlaces(
      module,
      request.stages.value_or(2 * static_cast<int>(std::max<size_t>(parallelism.meshes.size(), 1))),
      request.cuts, chain);
  ASSIGN_OR_RETURN(proto::Plan plan, Search(training, module, chain, request, mesh));
  return PlanAccess::Create(std::move(plan));
}

}  // namespace pipeshard
