#include "pipeshard/cli/infer/inference_run.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/launch.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/cli/common/progress.h"
#include "pipeshard/cli/common/weight_notes.h"
#include "pipeshard/launcher/data/dataset.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/data/prefetcher.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

absl::Status CheckOutput(const proto::Plan& plan, const InferFlags& flags) {
  std::vector<NamedPath> inputs = flags.other_inputs;
  inputs.push_back({"the weights", flags.launch.weights_file});
  for (const std::string& path : flags.data) inputs.push_back({"the data", path});
  return CheckOutputsAreDistinct({{"--save", flags.save, FileKind::kTensors}}, std::move(inputs),
                                 ModelFiles(plan, plan.model_path()));
}

// An output with rows has one for each row of the data. Another gets a first dimension of batches.
absl::StatusOr<TensorTypes> SavedOutputs(const proto::Plan& plan, const Dataset& dataset) {
  TensorTypes types;
  for (const proto::Output& output : plan.outputs()) {
    TensorType type = TypeOf(output);
    if (!type.shape.empty() && type.shape[0] == plan.batch()) {
      type.shape[0] = dataset.rows();
    } else if (dataset.rows() % plan.batch() == 0) {
      type.shape.insert(type.shape.begin(), dataset.batches());
    } else {
      return InvalidArgument("output '", output.name(), "' is ", type.ToString(),
                             ", without a row for each row of the batch, so the last batch cannot ",
                             "be short; give a --batch that divides ", dataset.rows());
    }
    RETURN_IF_ERROR(At(absl::StrCat("output '", output.name(), "'"), CheckShape(type.shape)));
    types[output.name()] = std::move(type);
  }
  return types;
}

absl::Status CheckRowsAreAlike(const proto::Output& planned, const Tensor& made) {
  const auto row = [](absl::Span<const int64_t> shape) {
    return shape.subspan(shape.empty() ? 0 : 1);
  };
  if (row(planned.shape()) == row(made.shape())) return absl::OkStatus();
  return InvalidArgument("the rows of output '", planned.name(),
                         "' have another shape in the short ",
                         "last batch; give a --batch that divides the data's rows");
}

absl::Status InferAll(Job& job, const proto::Plan& plan, const Dataset& dataset,
                      SafetensorsWriter& writer) {
  const int64_t batches = dataset.batches();
  // The last batch goes first, so that a model that cannot take a short one is refused at once.
  const auto index_at = [batches](int64_t turn) { return (turn + batches - 1) % batches; };
  Prefetcher<NamedTensors> prefetcher(
      [&](int64_t turn) { return dataset.ReadBatchOfOnePass(index_at(turn)); }, 0, batches);
  Progress progress("batch", 0, batches);
  int64_t submitted = 0;
  for (int64_t turn = 0; turn < batches; ++turn) {
    for (; submitted < batches && submitted <= turn + 1; ++submitted) {  // One batch ahead.
      ASSIGN_OR_RETURN(const NamedTensors batch, prefetcher.Next());
      RETURN_IF_ERROR(job.SubmitInference(batch));
    }
    ASSIGN_OR_RETURN(const NamedTensors outputs, job.WaitForOutputs());
    for (const proto::Output& output : plan.outputs()) {
      RETURN_IF_ERROR(CheckRowsAreAlike(output, outputs.at(output.name())));
      RETURN_IF_ERROR(writer.Write(output.name(), index_at(turn) * NumElements(output.shape()),
                                   outputs.at(output.name())));
    }
    progress.Show(turn + 1);
  }
  return writer.Commit();
}

}  // namespace

absl::Status RunInference(const Plan& plan, std::vector<DataFile> data, const InferFlags& flags) {
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutput(message, flags));
  ASSIGN_OR_RETURN(const Dataset dataset, Dataset::Create(std::move(data), message));
  RETURN_IF_ERROR(dataset.CheckFirstRows(dataset.batches()));
  ASSIGN_OR_RETURN(const TensorTypes types, SavedOutputs(message, dataset));
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(flags.save, types));
  ASSIGN_OR_RETURN(Job job, LaunchAndAnnounce(plan, flags.launch));
  RETURN_IF_ERROR(WarnOfMissingWeights(message, flags.launch.weights_file));
  const Stopwatch clock;
  RETURN_IF_ERROR(InferAll(job, message, dataset, writer));
  PrintOutcome(absl::StrFormat("Inferred %s in %.1f s\nSaved %s to %s\n",
                               Plural(dataset.rows(), "row"), clock.seconds(),
                               Plural(std::ssize(types), "output"), flags.save));
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
