#include "tests/training/oracle.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/support/planning.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

constexpr double kTolerance = 2e-5;

Outcome Oracle(const TrainingCase& training_case, const Module& step) {
  NamedArrays sources = SourcesOf(training_case, step);
  Outcome outcome;
  for (int number = 0; number < training_case.steps; ++number) {
    sources[kStepSetting] = Array(Tensor::Floats({}, {static_cast<float>(number + 1)}));
    sources[kTrainingSetting] = Array(Tensor::Floats({}, {1}));
    NamedArrays next = sources;
    Evaluator evaluator = ReferenceEvaluator(step, sources);
    const auto output = [&](int index) {
      return evaluator.Evaluate(step.tables().outputs[index].value).value()[0];
    };
    StepResult& result = outcome.steps.emplace_back();
    result.loss = output(0);
    result.grad_norm = output(1);
    for (const StateEntry& state : step.tables().state) {
      if (state.updated >= 0) next[state.description.name()] = *evaluator.Evaluate(state.updated);
    }
    sources = std::move(next);
  }
  for (const StateEntry& state : step.tables().state) {
    const std::string& name = state.description.name();
    if (state.description.saved()) outcome.weights[name] = sources.at(name).ToTensor();
  }
  return outcome;
}

void ExpectClose(const Outcome& got, const Outcome& want) {
  double largest_norm = 0;
  for (size_t i = 0; i < want.steps.size(); ++i) {
    const StepResult& step = want.steps[i];
    ASSERT_TRUE(std::isfinite(step.grad_norm));
    EXPECT_NEAR(got.steps[i].loss, step.loss, kTolerance * step.loss) << "step " << i;
    EXPECT_NEAR(got.steps[i].grad_norm, step.grad_norm, kTolerance * step.grad_norm)
        << "step " << i;
    largest_norm = std::max<double>(largest_norm, step.grad_norm);
  }
  for (const auto& [name, weight] : want.weights) {
    ASSERT_TRUE(got.weights.contains(name)) << name;
    EXPECT_THAT(
        Array(got.weights.at(name)).values,
        testing::Pointwise(testing::DoubleNear(1e-6 * (1 + largest_norm)), Array(weight).values))
        << name;
  }
}

absl::StatusOr<Plan> MovedToCpus(const Plan& plan) {
  proto::Plan message = PlanAccess::Message(plan);
  message.clear_cluster();
  for (proto::Mesh& mesh : *message.mutable_meshes()) {
    mesh.clear_scratch_bytes();  // The back end takes what it needs.
    mesh.clear_communicator_bytes();
  }
  return PlanAccess::Create(std::move(message));
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const Training& training, const TestLayout& layout) {
  Cluster cluster = {std::vector(layout.mesh.hosts, layout.mesh.devices_per_host),
                     {.memory_bytes = layout.device_memory_bytes,
                      .kind = layout.is_lowered_for_gpus ? "cuda" : "cpu"}};
  if (layout.has_slow_links)
    cluster.inside_host.bytes_per_second = cluster.between_hosts.bytes_per_second = 1e4;
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(cluster));
  std::mt19937 random(layout.scramble.value_or(0));
  ASSIGN_OR_RETURN(Plan plan, layout.scramble
                                  ? Planning(training, mesh, layout.parallelism).Scrambled(random)
                                  : Compile(training, mesh, layout.parallelism));
  return layout.is_lowered_for_gpus ? MovedToCpus(plan) : plan;
}

NamedArrays SourcesOf(const TrainingCase& training_case, const Module& step) {
  std::mt19937 random(training_case.seed);
  NamedArrays sources = training_case.given;
  for (const InputEntry& input : step.tables().inputs) {
    if (input.description.is_setting()) continue;
    sources.emplace(input.description.name(), RandomArray(step.value(input.value).type, random));
  }
  for (const StateEntry& state : step.tables().state) {
    const TensorType& type = step.value(state.value).type;
    sources.emplace(state.description.name(),
                    state.description.saved() ? RandomArray(type, random) : Array(type));
  }
  return sources;
}

std::string TestLayout::ToString() const {
  return absl::StrCat(
      "mesh ", mesh.hosts, "x", mesh.devices_per_host, ", stages ", parallelism.stages.value_or(0),
      ", microbatches ", parallelism.microbatches.value_or(0), ", ",
      parallelism.schedule ? NameOf(*parallelism.schedule) : "any schedule", ", sharding ",
      parallelism.sharding ? static_cast<int>(*parallelism.sharding) : -1,
      parallelism.recompute == Recompute::kAll ? ", recomputed" : "", scramble ? ", scrambled" : "",
      is_lowered_for_gpus ? ", lowered for GPUs" : "");
}

absl::StatusOr<Outcome> Train(const TrainingCase& training_case, const TestLayout& layout) {
  ASSIGN_OR_RETURN(const Module step, BuildTrainingStep(training_case.training));
  const NamedArrays sources = SourcesOf(training_case, step);
  NamedTensors batch;
  for (const InputEntry& input : step.tables().inputs) {
    const std::string& name = input.description.name();
    if (!input.description.is_setting()) batch[name] = sources.at(name).ToTensor();
  }
  LaunchOptions options;
  for (const StateEntry& state : step.tables().state) {
    const std::string& name = state.description.name();
    if (state.description.saved()) options.weights[name] = sources.at(name).ToTensor();
  }
  ASSIGN_OR_RETURN(const Plan plan, PlanFor(training_case.training, layout));
  ASSIGN_OR_RETURN(Job job, Launch(plan, options));
  Outcome outcome;
  for (int number = 0; number < training_case.steps; ++number) {
    ASSIGN_OR_RETURN(outcome.steps.emplace_back(), job.Step(batch));
  }
  ASSIGN_OR_RETURN(outcome.weights, job.Weights());
  return outcome;
}

void ExpectAsUnsplit(const TrainingCase& training_case, const std::vector<TestLayout>& layouts) {
  ASSERT_OK_AND_ASSIGN(const Module step,
                       BuildTrainingStep(training_case.training, /*fuses_attention=*/false,
                                         /*accumulates=*/false, /*skips_dead_rows=*/false));
  const Outcome want = Oracle(training_case, step);
  for (const TestLayout& layout : layouts) {
    SCOPED_TRACE(layout.ToString());
    ASSERT_OK_AND_ASSIGN(const Outcome got, Train(training_case, layout));
    ExpectClose(got, want);
  }
}

}  // namespace pipeshard
