#include "pipeshard/launcher/cli/commands.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/outputs.h"
#include "pipeshard/launcher/cli/storage_watchdog.h"
#include "pipeshard/launcher/cli/training_run.h"
#include "pipeshard/launcher/model_state.h"
#include "pipeshard/plan/plan_access.h"
#include "pipeshard/plan/planned_cluster.h"

namespace pipeshard::cli {
namespace {

absl::StatusOr<Graph> LoadModel(const CompileFlags& flags, const StoredTensors& data) {
  absl::string_view settings = flags.model;
  if (settings == "gpt") settings = "gpt:";
  if (absl::ConsumePrefix(&settings, "gpt:")) {
    if (!flags.dims.empty()) {
      return InvalidArgument("--dim does not apply to the built-in model; write gpt:seq=N");
    }
    ASSIGN_OR_RETURN(const GptConfig config, ParseGptConfig(settings));
    return BuildGpt(config, flags.batch.value_or(kDefaultGptBatch));
  }
  OnnxOptions options = {.batch = flags.batch, .dims = flags.dims};
  for (const auto& [name, stored] : data) options.data_shapes[name] = stored.type.shape;
  return ImportOnnx(flags.model, options);
}

absl::StatusOr<Plan> CompileModel(const CompileFlags& flags, Cluster cluster,
                                  const StoredTensors& data) {
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(std::move(cluster)));
  ASSIGN_OR_RETURN(const Graph model, LoadModel(flags, data));
  for (const std::string& warning : model.warnings()) PrintWarning(warning);
  return Compile({.model = model,
                  .loss = flags.loss,
                  .optimizer = flags.optimizer,
                  .freeze = flags.freeze,
                  .precision = flags.precision},
                 mesh, flags.parallelism);
}

absl::StatusOr<Plan> CompileForThisMachine(const CompileFlags& flags, Cluster cluster,
                                           const StoredTensors& data) {
  const std::optional<int64_t> share = ShareThisMachine(cluster);
  absl::StatusOr<Plan> plan = CompileModel(flags, std::move(cluster), data);
  // A refusal that quotes the limit must say where a number that the user never gave comes from.
  if (plan.ok() || !share || !absl::StrContains(plan.status().message(), FormatBytes(*share))) {
    return plan;
  }
  return absl::Status(
      plan.status().code(),
      absl::StrCat(plan.status().message(), "\nThe limit of ", FormatBytes(*share),
                   " is a device's share of this machine's memory; --device-memory sets another."));
}

}  // namespace

absl::Status CompileCommand(const CompileFlags& flags, const std::string& plan_path) {
  ASSIGN_OR_RETURN(Cluster cluster, DescribeCluster(flags.hardware));
  ASSIGN_OR_RETURN(const Plan plan, CompileModel(flags, std::move(cluster), {}));
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutputsAreDistinct({{"-o", plan_path}},
                                          {{"the cluster file", flags.hardware.cluster}},
                                          ModelFiles(message, message.model_path())));
  RETURN_IF_ERROR(plan.Save(plan_path));
  PrintNote(plan.Summary());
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
  ASSIGN_OR_RETURN(const Cluster cluster, PlannedCluster(PlanAccess::Message(plan)));
  RETURN_IF_ERROR(At(plan_path, CheckRunnable(cluster)));
  ASSIGN_OR_RETURN(DataFile data, DataFile::Open(flags.data));
  return RunTraining(plan, {"the plan", plan_path}, std::move(data), flags);
}

absl::Status TrainCommand(const CompileFlags& compile_flags, const RunFlags& run_flags) {
  const StorageWatchdog watchdog(run_flags.launch.timeout_seconds);
  ASSIGN_OR_RETURN(Cluster cluster, DescribeCluster(compile_flags.hardware));
  RETURN_IF_ERROR(CheckRunnable(cluster));
  ASSIGN_OR_RETURN(DataFile data, DataFile::Open(run_flags.data));
  ASSIGN_OR_RETURN(const Plan plan,
                   CompileForThisMachine(compile_flags, std::move(cluster), data.tensors));
  return RunTraining(plan, {"the cluster file", compile_flags.hardware.cluster}, std::move(data),
                     run_flags);
}

}  // namespace pipeshard::cli
