#include "pipeshard/compiler/compile.h"

#include <algorithm>

#include "pipeshard/base/file.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/finalists.h"
#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/lowering/mesh_code.h"
#include "pipeshard/compiler/passes/inference.h"
#include "pipeshard/compiler/passes/loss.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/compiler/search/explorer.h"
#include "pipeshard/compiler/size_check.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {
namespace {

// How often the whole search runs again, when its plans need more memory than it estimated.
constexpr int kMostRetries = 3;

// For a graph that was built in code. Whoever changes what an op of ops.h expands to must raise the
// number in the name, so that older checkpoints are not refused.
std::map<std::string, std::string> FactsOfBuiltModel(const Module& model) {
  if (!model.tables().model_facts.empty()) return model.tables().model_facts;
  if (!model.tables().model_path.empty()) return {};
  return {{"the fingerprint (1) of the model's ops",
           absl::StrCat(absl::Hex(Fingerprint(Prune(model).ToString()), absl::kZeroPad16))}};
}

proto::Plan DescribeJob(const Graph& graph, Precision precision, const Cluster& cluster) {
  const ModuleTables& model = ModuleOf(graph).tables();
  proto::Plan plan;
  plan.set_model_path(model.model_path);
  plan.set_model_fingerprint(model.model_fingerprint);
  for (const auto& [name, value] : FactsOfBuiltModel(ModuleOf(graph))) {
    proto::Plan::ModelFact& fact = *plan.add_model_facts();
    fact.set_name(name);
    fact.set_value(value);
  }
  plan.set_precision(NameOf(precision));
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
  if (idle > 0) {
    plan.add_notes(absl::StrCat("It leaves ", Plural(idle, "device"), " idle, since ",
                                request.given.meshes.empty()
                                    ? "no plan with more was predicted to be faster."
                                    : "the given meshes take no more."));
  }
  if (!request.splittable.ok() && request.batch > 1) {
    plan.add_notes(
        absl::StrCat("There is one microbatch, since ", request.splittable.message(), "."));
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

absl::StatusOr<proto::Plan> Search(const proto::Plan& job, const Module& module, const Chain& chain,
                                   const Request& request, const VirtualMesh& mesh) {
  ASSIGN_OR_RETURN(const std::vector<Outline> outlines,
                   OutlinesFor(request, mesh, static_cast<int>(chain.places.size()) - 1));
  ASSIGN_OR_RETURN(const OptionFinder finder, OptionFinder::Create(module, chain, request.given));
  const StepFacts facts = FactsOfStep(module, request.batch);
  ShardingSearch search(module, chain, finder, facts);
  Estimator estimator(chain, mesh, request, search);
  Explorer explorer(mesh, request, search, estimator);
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
                     request.given);
}

// `job` has no loss if the step is for inference.
absl::StatusOr<Plan> PlanStep(const Module& step, Precision precision, const proto::Plan& job,
                              const VirtualMesh& mesh, const Parallelism& given) {
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(step));
  RETURN_IF_ERROR(CheckMightFit(step, mesh.cluster()));
  const absl::StatusOr<Module> split = SplitBatch(step, batch);
  const absl::Status splittable = split.ok() ? CheckOutputsHaveRows(*split, batch) : split.status();
  const Module module = SetPrecision(splittable.ok() ? *split : KeepBatchWhole(step), precision);

  Chain chain = ChainOf(module);
  if (chain.size() == 0)
    return InvalidArgument(job.loss().empty() ? "no output depends" : "the loss does not depend",
                           " on the data");
  ASSIGN_OR_RETURN(Request request, Request::Check(given, module, chain, batch, splittable, mesh));
  if (job.optimizer() == NameOf(Lamb{}) && request.states.size() > 1)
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
  FindPlaces(module, request.stages.value_or(least_stages), request.cuts, chain);
  ASSIGN_OR_RETURN(proto::Plan plan, Search(job, module, chain, request, mesh));
  plan.set_needs_whole_batches(job.loss().empty() ? !split.ok() || SumsOverRows(*split)
                                                  : step.tables().needs_whole_batches);
  return PlanAccess::Create(std::move(plan));
}

void AddConstant(const char* name, double value, proto::Plan& job) {
  proto::Plan::OptimizerConstant& constant = *job.add_optimizer_constants();
  constant.set_name(name);
  constant.set_value(value);
}

template <typename Adaptive>
void AddConstants(const Adaptive& optimizer, proto::Plan& job) {
  AddConstant("beta1", optimizer.beta1, job);
  AddConstant("beta2", optimizer.beta2, job);
}

void AddConstants(const Sgd& optimizer, proto::Plan& job) {
  AddConstant("momentum", optimizer.momentum, job);
}

}  // namespace

absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism) {
  RETURN_IF_ERROR(CheckMightFit(ModuleOf(training.model), mesh.cluster()));
  const bool fuses_attention =
      training.precision != Precision::kFloat32 && HasDevices(mesh, /*cpus=*/false);
  ASSIGN_OR_RETURN(const Module step, BuildTrainingStep(training, fuses_attention));
  proto::Plan job = DescribeJob(training.model, training.precision, mesh.cluster());
  job.set_loss(NameOf(training.loss));
  job.set_optimizer(NameOf(training.optimizer));
  std::visit([&](const auto& optimizer) { AddConstants(optimizer, job); }, training.optimizer);
  return PlanStep(step, training.precision, job, mesh, parallelism);
}

absl::StatusOr<Plan> CompileInference(const Inference& inference, const VirtualMesh& mesh,
                                      const Parallelism& parallelism) {
  if (parallelism.recompute == Recompute::kAll)
    return InvalidArgument("inference has no backward pass, so there is nothing to recompute");
  if (parallelism.schedule && SplitsBackward(*parallelism.schedule)) {
    return InvalidArgument("a zero-bubble schedule needs a backward pass, and inference has none");
  }
  ASSIGN_OR_RETURN(const Module step, BuildInferenceStep(inference));
  return PlanStep(step, inference.precision,
                  DescribeJob(inference.model, inference.precision, mesh.cluster()), mesh,
                  parallelism);
}

}  // namespace pipeshard
