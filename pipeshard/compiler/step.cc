#include "pipeshard/compiler/step.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/lowering/mesh_code.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/frozen_weights.h"
#include "pipeshard/compiler/passes/inference.h"
#include "pipeshard/compiler/passes/loss.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/row_order.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/compiler/size_check.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// It ignores the order in which the nodes were added, since C++ leaves that of a call's arguments
// to its compiler.
uint64_t FingerprintOfOps(const Module& module) {
  std::vector<uint64_t> hashes;  // For each value, of all that makes it.
  for (int value = 0; value < module.value_count(); ++value) {
    const Node& node = module.producer(value);
    std::string text = absl::StrCat(node.op->ToString(), " ", value - node.results[0], " ",
                                    module.value(value).type.ToString());
    for (const int operand : node.operands) absl::StrAppend(&text, " ", hashes[operand]);
    hashes.push_back(Fingerprint(text));
  }
  std::string text;
  for (const OutputEntry& output : module.tables().outputs) {
    absl::StrAppend(&text, output.name, " ", hashes[output.value], "\n");
  }
  std::ranges::sort(hashes);
  return Fingerprint(text + absl::StrJoin(hashes, " "));
}

// For a graph that was built in code. Whoever changes what an op of ops.h expands to must raise the
// number in the name, so that older checkpoints are not refused.
std::map<std::string, std::string> FactsOfBuiltModel(const Module& model) {
  if (!model.tables().model_facts.empty()) return model.tables().model_facts;
  if (!model.tables().model_path.empty()) return {};
  return {{"the fingerprint (3) of the model's ops",
           absl::StrCat(absl::Hex(FingerprintOfOps(Prune(model)), absl::kZeroPad16))}};
}

proto::Plan DescribeModel(const Graph& graph, Precision precision, const Cluster& cluster) {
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

void AddConstant(const std::string& name, double value, proto::Plan& job) {
  proto::Plan::OptimizerConstant& constant = *job.add_optimizer_constants();
  constant.set_name(name);
  constant.set_value(value);
}

template <typename Adaptive>
void AddConstants(const Adaptive& optimizer, int group, proto::Plan& job) {
  AddConstant(ForGroup("beta1", group), optimizer.beta1, job);
  AddConstant(ForGroup("beta2", group), optimizer.beta2, job);
}

void AddConstants(const Sgd& optimizer, int group, proto::Plan& job) {
  AddConstant(ForGroup("momentum", group), optimizer.momentum, job);
}

void AddConstants(const Muon& optimizer, int group, proto::Plan& job) {
  AddConstant(ForGroup("momentum", group), optimizer.momentum, job);
  if (optimizer.others) AddConstants(*optimizer.others, group, job);
}

StepFacts FactsOfStep(const Module& step, int64_t batch) {
  double weights = 0;
  double moments = 0;
  for (const StateEntry& state : step.tables().state) {
    const auto bytes = static_cast<double>(step.value(state.value).type.bytes());
    const proto::State::Kind kind = state.description.kind();
    if (kind == proto::State::TRAINED_WEIGHT) weights += bytes;
    if (kind == proto::State::OPTIMIZER || kind == proto::State::GRADIENT_SUM) moments += bytes;
  }
  return {batch, static_cast<int>(moments / std::max(weights, 1.0))};
}

// With one microbatch, the ops after a join can be split over devices as all others are.
absl::Status CheckCanJoin(const std::string& join, const Parallelism& given) {
  if (join.empty()) return absl::OkStatus();
  if (given.microbatches == 1) return InvalidArgument(join);
  const Schedule schedule = given.schedule.value_or(Schedule::kGPipe);
  if (schedule == Schedule::kGPipe || schedule == Schedule::kInterleaved) return absl::OkStatus();
  return InvalidArgument(join, "; so all forward passes must come first, which needs the schedule ",
                         "gpipe or interleaved");
}

absl::StatusOr<Module> BuildWholeStep(const Workload& workload, const VirtualMesh& mesh,
                                      bool accumulates, bool skips_dead_rows) {
  const auto* training = std::get_if<Training>(&workload);
  if (training == nullptr)
    return BuildInferenceStep(std::get<Inference>(workload), skips_dead_rows);
  RETURN_IF_ERROR(CheckMightFit(ModuleOf(training->model), mesh.cluster()));
  const bool fuses_attention =
      training->precision != Precision::kFloat32 && HasDevices(mesh, /*cpus=*/false);
  return BuildTrainingStep(*training, fuses_attention, accumulates, skips_dead_rows);
}

// 0 if microbatches are free, 1 if they must be joined, and 2 if there can be none.
int MixingOfRows(const absl::StatusOr<Module>& split) {
  return !split.ok() ? 2 : (split->tables().join.empty() ? 0 : 1);
}

}  // namespace

Graph& ModelOf(Workload& workload) {
  return std::visit([](auto& kind) -> Graph& { return kind.model; }, workload);
}

absl::StatusOr<Step> BuildStep(const Workload& workload, const VirtualMesh& mesh,
                               const StepOptions& options) {
  ASSIGN_OR_RETURN(Module whole,
                   BuildWholeStep(workload, mesh, options.accumulates, /*skips_dead_rows=*/true));
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(whole));
  RETURN_IF_ERROR(CheckMightFit(whole, mesh.cluster()));
  const bool trains = std::holds_alternative<Training>(workload);
  absl::StatusOr<Module> split = SplitBatch(whole, batch);
  // A mask that lies across the batch's rows would tie them together where the model does not.
  if (batch > 1 && MixingOfRows(split) > 0 && whole.tables().skips_rows) {
    ASSIGN_OR_RETURN(Module plain, BuildWholeStep(workload, mesh, options.accumulates,
                                                  /*skips_dead_rows=*/false));
    if (auto plain_split = SplitBatch(plain, batch);
        MixingOfRows(plain_split) < MixingOfRows(split)) {
      whole = std::move(plain);
      split = std::move(plain_split);
    }
  }
  Step step = {.splittable = split.ok() ? CheckOutputsHaveRows(*split, batch) : split.status()};
  if (step.splittable.ok()) step.splittable = CheckCanJoin(split->tables().join, options.given);
  step.module = step.splittable.ok() ? *split : KeepBatchWhole(whole, batch);
  if (trains && step.splittable.ok()) step.module = FreeOrderOfRows(std::move(step.module), batch);
  step.module = SetPrecision(step.module,
                             std::visit([](const auto& kind) { return kind.precision; }, workload));
  step.module = KeepFrozenWeightsNarrow(std::move(step.module), options.first);
  step.chain = ChainOf(step.module);
  if (step.chain.size() == 0) {
    return InvalidArgument(trains ? "the loss does not depend" : "no output depends",
                           " on the data");
  }
  step.facts = FactsOfStep(step.module, batch);
  step.needs_whole_batches =
      trains ? whole.tables().needs_whole_batches : !split.ok() || SumsOverRows(*split);
  return step;
}

proto::Plan DescribeJob(const Workload& workload, const Cluster& cluster) {
  proto::Plan job = std::visit(
      [&](const auto& kind) { return DescribeModel(kind.model, kind.precision, cluster); },
      workload);
  const auto* training = std::get_if<Training>(&workload);
  if (training == nullptr) return job;
  job.set_loss(NameOf(training->loss));
  job.set_adds_batches(training->adds_batches);
  int group = 0;
  for (const Optimizer& optimizer : OptimizersOf(*training)) {
    absl::StrAppend(job.mutable_optimizer(), group == 0 ? "" : "+", NameOf(optimizer));
    std::visit([&](const auto& kind) { AddConstants(kind, group++, job); }, optimizer);
  }
  for (group = 1; group <= std::ssize(training->groups); ++group) {
    const auto steps = static_cast<double>(training->groups[group - 1].extra_steps);
    AddConstant(ForGroup("extra steps", group), steps, job);
  }
  return job;
}

}  // namespace pipeshard
