#include "pipeshard/cli/commands.h"

#include <functional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/launch.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/cli/common/storage_watchdog.h"
#include "pipeshard/cli/infer/inference_run.h"
#include "pipeshard/cli/train/training_run.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

using DataShapes = std::map<std::string, Shape>;
using Compiler = std::function<absl::StatusOr<Plan>(const Graph&, const VirtualMesh&)>;

absl::StatusOr<Graph> LoadModel(const ModelFlags& flags, const DataShapes& data) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(flags.path, absl::MaxSplits(':', 1));
  const auto& [name, settings] = parts;
  if (name != "gpt" && name != "llama")
    return ImportOnnx(flags.path, {.batch = flags.batch, .dims = flags.dims, .data_shapes = data});
  if (!flags.dims.empty())
    return InvalidArgument("--dim does not apply to the built-in model; write ", name, ":seq=N");
  const int64_t batch = flags.batch.value_or(kDefaultBuiltInBatch);
  if (name == "llama") {
    ASSIGN_OR_RETURN(const LlamaConfig config, ParseLlamaConfig(settings));
    return BuildLlama(config, batch);
  }
  ASSIGN_OR_RETURN(const GptConfig config, ParseGptConfig(settings));
  return BuildGpt(config, batch);
}

template <typename Adaptive>
absl::Status Tune(const CompileFlags& flags, Adaptive& optimizer) {
  if (flags.momentum) {
    return InvalidArgument("--momentum needs --optimizer sgd or muon; the others take --betas");
  }
  if (flags.betas) std::tie(optimizer.beta1, optimizer.beta2) = *flags.betas;
  if (flags.epsilon) optimizer.epsilon = *flags.epsilon;
  return absl::OkStatus();
}

absl::Status Tune(const CompileFlags& flags, Sgd& optimizer) {
  if (flags.betas || flags.epsilon) {
    return InvalidArgument(flags.betas ? "--betas" : "--eps", " needs --optimizer adamw or lamb");
  }
  if (flags.momentum) optimizer.momentum = *flags.momentum;
  return absl::OkStatus();
}

absl::Status Tune(const CompileFlags& flags, Muon& optimizer) {
  if (flags.momentum) optimizer.momentum = *flags.momentum;
  if (flags.betas) std::tie(optimizer.others->beta1, optimizer.others->beta2) = *flags.betas;
  if (flags.epsilon) optimizer.others->epsilon = *flags.epsilon;
  return absl::OkStatus();
}

// `flags` must outlive the result.
absl::StatusOr<Compiler> TrainingCompiler(const CompileFlags& flags) {
  Optimizer optimizer = flags.optimizer;
  RETURN_IF_ERROR(std::visit([&](auto& chosen) { return Tune(flags, chosen); }, optimizer));
  return Compiler([&flags, optimizer](const Graph& model, const VirtualMesh& mesh) {
    return Compile({.model = model,
                    .loss = flags.loss,
                    .optimizer = optimizer,
                    .freeze = flags.freeze,
                    .precision = flags.model.precision,
                    .no_decay = flags.no_decay,
                    .deterministic = flags.deterministic,
                    .train_only = flags.train_only,
                    .reports_expert_load = flags.expert_load},
                   mesh, flags.model.parallelism);
  });
}

absl::StatusOr<Plan> CompileModel(const ModelFlags& flags, const Compiler& compile, Cluster cluster,
                                  const DataShapes& data) {
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(std::move(cluster)));
  ASSIGN_OR_RETURN(const Graph model, LoadModel(flags, data));
  for (const std::string& warning : model.warnings()) PrintWarning(warning);
  return compile(model, mesh);
}

absl::StatusOr<Plan> CompileForThisMachine(const ModelFlags& flags, const Compiler& compile,
                                           const DataShapes& data, const LaunchOptions& launch) {
  ASSIGN_OR_RETURN(Cluster cluster,
                   DescribeLocalCluster(flags.hardware, ResolvePath("/proc/self/exe"),
                                        {launch.timeout_seconds}));
  const std::optional<int64_t> share = ShareThisMachine(cluster);
  absl::StatusOr<Plan> plan = CompileModel(flags, compile, std::move(cluster), data);
  // A refusal for the limit must say where a number that the user never gave comes from.
  if (plan.ok() || !share || !absl::StartsWith(plan.status().message(), "no plan fits in memory")) {
    return plan;
  }
  return WithLine(plan.status(), "The limit of ", FormatBytes(*share),
                  " is a device's share of this machine's memory; --device-memory sets another.");
}

void NoteAssumedGpus(const HardwareFlags& flags) {
  if (flags.device != kAnyGpu) return;
  PrintNote(
      "note: this plan assumes the figures of h100-80gb; `pipeshard profile --device cuda` "
      "measures a machine's own\n");
}

// This machine's memory and GPUs count only if the workers run here.
absl::StatusOr<Plan> CompileToLaunch(const ModelFlags& flags, const Compiler& compile,
                                     const DataShapes& data, const LaunchOptions& launch) {
  if (std::holds_alternative<LocalWorkers>(launch.workers)) {
    return CompileForThisMachine(flags, compile, data, launch);
  }
  ASSIGN_OR_RETURN(Cluster cluster, DescribeCluster(flags.hardware));
  NoteAssumedGpus(flags.hardware);
  return CompileModel(flags, compile, std::move(cluster), data);
}

}  // namespace

absl::Status CompileCommand(const CompileFlags& flags, const std::string& plan_path) {
  ASSIGN_OR_RETURN(const Compiler compile, TrainingCompiler(flags));
  ASSIGN_OR_RETURN(Cluster cluster, DescribeCluster(flags.model.hardware));
  ASSIGN_OR_RETURN(const Plan plan, CompileModel(flags.model, compile, std::move(cluster), {}));
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutputsAreDistinct({{"-o", plan_path, FileKind::kPlan}},
                                          {{"the cluster file", flags.model.hardware.cluster}},
                                          ModelFiles(message, message.model_path())));
  RETURN_IF_ERROR(plan.Save(plan_path));
  PrintNote(plan.Summary());
  NoteAssumedGpus(flags.model.hardware);
  PrintOutcome(absl::StrCat("Wrote ", plan_path, "\n"));
  return absl::OkStatus();
}

absl::Status ExplainCommand(const std::string& plan_path, const ExplainFlags& flags) {
  ASSIGN_OR_RETURN(const Plan plan, Plan::Load(plan_path));
  if (!flags.html.empty()) {
    const proto::Plan& message = PlanAccess::Message(plan);
    RETURN_IF_ERROR(CheckOutputsAreDistinct({{"--html", flags.html}}, {{"the plan", plan_path}},
                                            ModelFiles(message, message.model_path())));
    RETURN_IF_ERROR(WriteFileAtomically(flags.html, plan.ExplainHtml()));
  }
  if (flags.json) return PrintResult(plan.ExplainJson());
  if (flags.html.empty()) return PrintResult(plan.Explain());
  PrintOutcome(absl::StrCat("Wrote ", flags.html, "\n"));
  return absl::OkStatus();
}

absl::Status RunCommand(const std::string& plan_path, const RunFlags& flags) {
  const StorageWatchdog watchdog(flags.launch.timeout_seconds);
  ASSIGN_OR_RETURN(const Plan plan, Plan::Load(plan_path));
  if (FindProgram(PlanAccess::Message(plan), kTrainProgram) == nullptr) {
    return InvalidArgument(plan_path,
                           " is a plan of inference; give its model to `pipeshard infer`");
  }
  ASSIGN_OR_RETURN(std::vector<DataFile> data, OpenDataFiles(flags.data));
  return RunTraining(plan, plan_path, std::move(data), flags);
}

absl::Status TrainCommand(const CompileFlags& compile_flags, const RunFlags& run_flags) {
  const StorageWatchdog watchdog(run_flags.launch.timeout_seconds);
  const ModelFlags& model = compile_flags.model;
  ASSIGN_OR_RETURN(const Compiler compile, TrainingCompiler(compile_flags));
  ASSIGN_OR_RETURN(std::vector<DataFile> data, OpenDataFiles(run_flags.data));
  ASSIGN_OR_RETURN(const Plan plan,
                   CompileToLaunch(model, compile, data.front().Shapes(), run_flags.launch));
  return RunTraining(plan, /*plan_path=*/"", std::move(data), run_flags);
}

absl::Status InferCommand(const ModelFlags& model_flags, const InferFlags& flags) {
  const StorageWatchdog watchdog(flags.launch.timeout_seconds);
  const Compiler compile = [&](const Graph& model, const VirtualMesh& mesh) {
    return CompileInference({.model = model, .precision = model_flags.precision}, mesh,
                            model_flags.parallelism);
  };
  ASSIGN_OR_RETURN(std::vector<DataFile> data, OpenDataFiles(flags.data));
  ASSIGN_OR_RETURN(const Plan plan,
                   CompileToLaunch(model_flags, compile, data.front().Shapes(), flags.launch));
  return RunInference(plan, std::move(data), flags);
}

absl::Status WeightsCommand(const std::string& checkpoint, const std::string& path,
                            SavedType type) {
  const StorageWatchdog watchdog(LaunchOptions().timeout_seconds);
  RETURN_IF_ERROR(CheckOutputsAreDistinct({{"-o", path, FileKind::kTensors}}, {}, {}));
  ASSIGN_OR_RETURN(const std::vector<std::string> notes, ExtractWeights(checkpoint, path, type));
  for (const std::string& note : notes) PrintNote(absl::StrCat("note: ", note, "\n"));
  PrintOutcome(absl::StrCat("Saved the weights to ", path, "\n"));
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
