#include "pipeshard/launcher/job.h"

#include <algorithm>
#include <utility>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/checkpoint/settings.h"
#include "pipeshard/launcher/control/failure_report.h"
#include "pipeshard/launcher/running_job.h"
#include "pipeshard/launcher/tensors/model_folder.h"
#include "pipeshard/launcher/trainer.h"

namespace pipeshard {
namespace {

TensorTypes TypesToSave(const RunningJob& job, SavedType type) {
  return SavedTypes(PlanAccess::Message(job.plan()), type,
                    HasGivenWeights(job.attempts().options()));
}

template <typename T>
std::vector<std::string> NamesOf(const std::map<std::string, T>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& entry : tensors) names.push_back(entry.first);
  return names;
}

}  // namespace

Job::Job(std::shared_ptr<RunningJob> running) : running_(std::move(running)) {}
Job::Job(Job&& other) noexcept = default;
Job& Job::operator=(Job&& other) noexcept = default;
Job::~Job() = default;

absl::StatusOr<StepResult> Job::Step(const NamedTensors& batch) { return StepOver({&batch, 1}); }

absl::StatusOr<StepResult> Job::StepOver(absl::Span<const NamedTensors> batches) {
  RETURN_IF_ERROR(running_->CheckIdle());
  RETURN_IF_ERROR(SubmitOver(batches));
  return Wait();
}

absl::StatusOr<StepResult> Job::StepOverVariants(absl::Span<const VariantBatch> batches) {
  RETURN_IF_ERROR(running_->CheckIdle());
  std::vector<RunningJob::Batch> views;
  for (const VariantBatch& batch : batches) views.push_back({batch.tensors, batch.variant});
  RETURN_IF_ERROR(running_->Submit(views));
  return Wait();
}

absl::StatusOr<double> Job::ReadGradients(const VariantBatch& batch, const StateSink& sink) {
  return running_->ReadGradients({batch.tensors, batch.variant}, sink);
}

absl::Status Job::Submit(const NamedTensors& batch) { return SubmitOver({&batch, 1}); }

absl::Status Job::SubmitOver(absl::Span<const NamedTensors> batches) {
  std::vector<RunningJob::Batch> views;
  for (const NamedTensors& batch : batches) views.push_back({batch});
  return running_->Submit(views);
}

absl::Status Job::SetNumbers(int group, const OptimizerNumbers& numbers) {
  return running_->attempts().settings().SetNumbers(PlanAccess::Message(plan()), group, numbers);
}

absl::Status Job::Train(const TrainingLoop& loop) { return Trainer(*this, loop).Run(); }

absl::StatusOr<StepResult> Job::Wait() { return running_->Wait(); }

absl::StatusOr<Evaluation> Job::Evaluate(const NamedTensors& batch) {
  return running_->Evaluate(batch);
}

absl::StatusOr<NamedTensors> Job::Infer(const NamedTensors& batch, const Variant& variant) {
  RETURN_IF_ERROR(running_->CheckIdle());
  if (variant != nullptr) return running_->InferVariant({batch, variant});
  RETURN_IF_ERROR(SubmitInference(batch));
  return WaitForOutputs();
}

absl::Status Job::SubmitInference(const NamedTensors& batch) {
  return running_->SubmitInference(batch);
}

absl::StatusOr<NamedTensors> Job::WaitForOutputs() { return running_->WaitForOutputs(); }

int64_t Job::steps() const { return running_->position().steps; }

int Job::non_finite_steps() const { return running_->position().non_finite_steps; }

const std::vector<std::string>& Job::notes() const { return running_->notes(); }

absl::StatusOr<std::string> Job::SaveCheckpoint(const std::string& attachment) {
  RETURN_IF_ERROR(running_->SaveCheckpoint(attachment, /*may_go_on=*/false));
  return checkpoint()->path;
}

absl::Status Job::StartCheckpoint(const std::string& attachment) {
  return running_->SaveCheckpoint(attachment, /*may_go_on=*/true);
}

const std::string& Job::attachment() const { return running_->position().attachment; }

std::optional<SavedCheckpoint> Job::checkpoint() const { return running_->attempts().checkpoint(); }

bool Job::IsSaved() const {
  const std::optional<SavedCheckpoint> newest = checkpoint();
  return newest && newest->step == steps();
}

absl::StatusOr<NamedTensors> Job::Weights(SavedType type) {
  NamedTensors weights;
  for (const auto& [name, saved] : TypesToSave(*running_, type)) weights[name] = Tensor(saved);
  RETURN_IF_ERROR(running_->Download(
      NamesOf(weights), [&](const std::string& name, int64_t first_element, const Tensor& piece) {
        Tensor& whole = weights.at(name);
        const Tensor converted = piece.As(whole.dtype());
        std::ranges::copy(converted.bytes(),
                          whole.bytes().begin() + first_element * SizeOf(whole.dtype()));
        return absl::OkStatus();
      }));
  return weights;
}

absl::Status Job::SaveWeights(const std::string& path, SavedType type) {
  const TensorTypes types = TypesToSave(*running_, type);
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, types));
  RETURN_IF_ERROR(
      running_->Download(NamesOf(types), std::bind_front(&SafetensorsWriter::Write, &writer)));
  const std::string& moved = running_->attempts().options().model_path;
  RETURN_IF_ERROR(PrepareModelFolder(
      path, moved.empty() ? PlanAccess::Message(plan()).model_path() : moved, type));
  return writer.Commit();
}

absl::Status Job::ReadState(const std::vector<std::string>& names, const StateSink& sink) {
  return running_->Download(names, sink);
}

absl::Status Job::WriteState(const SuppliedState& state) { return running_->Overwrite(state); }

absl::Status Job::SaveTrace() { return running_->SaveTrace(); }

absl::StatusOr<JobCommunicator> Job::OpenCommunicator(const std::vector<int>& stages) {
  ASSIGN_OR_RETURN(const MeshSpan* span, running_->SpanOf(stages));
  const auto run =
      [job = std::weak_ptr(running_),
       span](absl::Span<const JobCollective> batch) -> absl::StatusOr<std::vector<RankResults>> {
    if (const std::shared_ptr<RunningJob> running = job.lock())
      return running->Communicate(*span, batch);
    return absl::FailedPreconditionError("the communicator's job has ended, or has restarted");
  };
  return JobCommunicator(static_cast<int>(span->ranks.size()), run);
}

absl::Status Job::failure() const { return running_->failure(); }

absl::Status Job::CheckNoWorkerDrains() const { return running_->CheckNoWorkerDrains(); }

bool Job::CanRecover() const { return running_->CanRecover(); }

absl::Status Job::Recover(const Recompiler& recompile) {
  if (!CanRecover()) {
    return failure().ok() ? absl::FailedPreconditionError("the job has lost no worker") : failure();
  }
  const auto start_next = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(running_, running_->CreateNext(recompile));
    return running_->Start();
  };
  // Only a new connection shows that a link between two workers is still cut.
  const absl::Status status = start_next();
  return HostsCutFromPeers(status).empty() ? status : start_next();
}

bool Job::MayRestart() const {
  const std::atomic<bool>* cancel = running_->attempts().options().cancel;
  return running_->attempts().has_restarts_left() && CanRecover() &&
         !(cancel != nullptr && *cancel);
}

absl::Status Job::Restart(absl::Status cause) {
  Attempts& attempts = running_->attempts();
  while (!cause.ok() && MayRestart()) {
    attempts.CountRestart(cause);
    cause = Recover();
  }
  if (cause.ok() || absl::IsCancelled(cause)) return cause;
  // The input was good enough to start with, so whatever refuses it now is a failure of the run.
  const absl::Status failed = At("the restart failed", absl::UnavailableError(cause.message()));
  return CanRecover() ? attempts.WithLimit(failed) : failed;
}

const Plan& Job::plan() const { return running_->plan(); }

std::vector<std::string> Job::TakeWarnings() {
  std::vector<std::string> warnings = running_->attempts().TakeUntold();
  std::ranges::move(running_->TakeWarnings(), std::back_inserter(warnings));
  return warnings;
}

absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options) {
  ASSIGN_OR_RETURN(std::shared_ptr<Attempts> attempts,
                   Attempts::Create(WithCheckpointSettings(options)));
  ASSIGN_OR_RETURN(std::shared_ptr<RunningJob> running,
                   RunningJob::Create(std::move(attempts), plan, std::nullopt));
  const absl::Status status = running->Start();
  Job job(std::move(running));
  if (status.ok() || (options.keeps_failed_launch && job.CanRecover())) return job;
  RETURN_IF_ERROR(job.MayRestart() ? job.Restart(status) : status);
  return job;
}

}  // namespace pipeshard
