// The part of RunningJob that runs programs.
#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/data/balance.h"
#include "pipeshard/launcher/running_job.h"
#include "pipeshard/launcher/short_batches.h"

namespace pipeshard {
namespace {

using ExpertLoad = decltype(StepResult::expert_load);

// Returns whether the fetch is the count of an expert.
bool AddToLoad(absl::string_view fetch, float count, ExpertLoad& load) {
  constexpr size_t kMostExperts = 1 << 24;
  if (!absl::ConsumePrefix(&fetch, kLoadFetchPrefix)) return false;
  const size_t space = fetch.rfind(' ');
  size_t expert = 0;
  if (!absl::SimpleAtoi(fetch.substr(space + 1), &expert) || expert >= kMostExperts) return false;
  std::vector<int64_t>& counts = load[std::string(fetch.substr(0, space))];
  counts.resize(std::max(counts.size(), expert + 1));
  counts[expert] += std::llround(count);
  return true;
}

absl::Status CheckFetched(const std::map<std::string, float>& fetches,
                          std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (fetches.contains(name)) continue;
    return absl::InternalError(absl::StrCat("no worker reported the step's '", name, "'"));
  }
  return absl::OkStatus();
}

// `otherwise` is its count if the loss has no labels to count.
absl::StatusOr<Evaluation> LossIn(const std::map<std::string, float>& fetches, double otherwise) {
  RETURN_IF_ERROR(CheckFetched(fetches, {kLossFetch}));
  const auto labels = fetches.find(kLabelCountFetch);
  return Evaluation{fetches.at(kLossFetch), labels != fetches.end() ? labels->second : otherwise};
}

// A loss or a metric over the batches of a step.
class JoinedNumber {
 public:
  void Add(const Evaluation& of_batch) {
    mean_.Add(of_batch);
    sum_ += of_batch.loss;
  }
  double In(const proto::Plan& plan) const {
    return plan.adds_batches() ? sum_ : mean_.mean().loss;
  }

 private:
  MeanOfLosses mean_;
  double sum_ = 0;
};

ProgramCall CallOf(const Programs& programs, const char* name) {
  return {programs.plan(), *FindProgram(programs.plan(), name), programs.number};
}

}  // namespace

absl::Status RunningJob::CheckCan(const char* program) const {
  RETURN_IF_ERROR(failure_);
  if (FindProgram(plan_, program) != nullptr) return absl::OkStatus();
  return InvalidArgument("the plan cannot ", program, ": it was compiled for ",
                         FindProgram(plan_, kTrainProgram) != nullptr ? "training" : "inference");
}

absl::Status RunningJob::CheckPending(const char* program) const {
  RETURN_IF_ERROR(CheckCan(program));
  if (pending_.empty()) return absl::FailedPreconditionError("no step has been submitted");
  return absl::OkStatus();
}

// A refusal gives its cause, and then how the batch differs from the plan's.
absl::StatusOr<SharedPrograms> RunningJob::ProgramsFor(const Batch& batch, bool accumulates) {
  BatchForm form = FormOf(plan_, batch.tensors, batch.variant);
  form.accumulates = accumulates;
  absl::StatusOr<SharedPrograms> programs = programs_.Find(form);
  if (!absl::IsInvalidArgument(programs.status()) || batch.variant != nullptr) return programs;
  InputValues ignored(plan_.inputs_size());
  const absl::Status mismatch = AddBatch(plan_, batch.tensors, ignored);
  if (mismatch.ok()) return programs.status();
  return InvalidArgument(programs.status().message(), "; for the plan's own shape, ",
                         mismatch.message());
}

bool RunningJob::LacksOnlyRows(const NamedTensors& batch) const {
  const auto is_shorter = [](const auto& given, const auto& own) {
    return !own.second.empty() && given.second[0] < own.second[0] &&
           std::equal(given.second.begin() + 1, given.second.end(), own.second.begin() + 1);
  };
  return std::ranges::equal(FormOf(plan_, batch).shapes, FormOf(plan_, {}).shapes, is_shorter);
}

// A failure ends all pending work, `pending` too.
absl::Status RunningJob::AwaitRuns(Pending& pending) {
  for (BatchRun& each : pending.runs) {
    if (each.fetches) continue;
    ASSIGN_OR_RETURN(each.fetches, FailUnlessOk(each.run.Wait()));
  }
  return absl::OkStatus();
}

absl::Status RunningJob::AwaitAllRuns() {
  for (Pending& pending : pending_) RETURN_IF_ERROR(AwaitRuns(pending));
  return absl::OkStatus();
}

absl::Status RunningJob::MakeRoomFor(const Programs& programs) {
  if (programs_.HasRoomFor(programs)) return absl::OkStatus();
  RETURN_IF_ERROR(AwaitAllRuns());
  RETURN_IF_ERROR(EndBackgroundSave(/*waits=*/true));  // Workers give up their snapshots.
  ASSIGN_OR_RETURN(const std::string refusal,
                   FailUnlessOk(programs_.MakeRoomFor(programs, *group_)));
  return refusal.empty() ? absl::OkStatus() : InvalidArgument("the batch is too large: ", refusal);
}

absl::Status RunningJob::Load(const Programs& programs) {
  if (programs_.Touch(programs)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeRoomFor(programs));
  RETURN_IF_ERROR(AwaitAllRuns());
  if (const absl::Status status = programs_.Load(programs, *group_); !status.ok()) Fail(status);
  return failure_;
}

// All that can be refused comes before the first run. That includes growing the workspace, which
// holds the step's gradients.
absl::Status RunningJob::Submit(absl::Span<const Batch> batches) {
  RETURN_IF_ERROR(CheckCan(kTrainProgram));
  if (batches.empty()) return InvalidArgument("a step needs a batch");
  RETURN_IF_ERROR(EndBackgroundSave(/*waits=*/false));
  if (pending_.empty()) step_clock_.Restart();
  const int64_t step = NextStep();
  std::vector<std::pair<SharedPrograms, InputValues>> parts;
  for (const Batch& batch : batches) {
    const std::string name = batches.size() == 1
                                 ? "the batch"
                                 : absl::StrCat("batch ", parts.size() + 1, " of ", batches.size());
    ASSIGN_OR_RETURN(SharedPrograms programs, At(name, ProgramsFor(batch, batches.size() > 1)));
    if (FindProgram(programs->plan(), kTrainProgram) == nullptr) {
      return InvalidArgument(name, " has a variant for inference");
    }
    if (programs->number != 0 && plan_.precision() == "fp8") {
      return InvalidArgument(
          "fp8 trains on one batch of the plan's shape in a step, since its scales ",
          "would clip the larger gradients of a smaller batch; use bf16");
    }
    InputValues values =
        attempts_->settings().ForStep(programs->plan(), {step, static_cast<int>(parts.size())});
    RETURN_IF_ERROR(At(name, AddBatch(programs->plan(), batch.tensors, values)));
    BalanceRows(programs->plan(), values);
    parts.emplace_back(std::move(programs), std::move(values));
  }
  for (const auto& [programs, values] : parts) RETURN_IF_ERROR(MakeRoomFor(*programs));
  const std::optional<SavedCheckpoint>& newest = attempts_->checkpoint();
  const int64_t saved = newest ? newest->step : 0;
  if (step - 1 == saved || (checkpointer_ && checkpointer_->open_step() == step - 1))
    attempts_->settings().NoteFirstStep(step - 1, saved);
  pending_.push_back({.lr = attempts_->settings().RateOf(plan_, step)});
  for (const auto& [programs, values] : parts) {
    RETURN_IF_ERROR(Load(*programs));
    std::vector<BatchRun>& runs = pending_.back().runs;
    // A call that waits for its turn holds a thread of its worker.
    constexpr size_t kMostOpenRuns = 8;
    if (runs.size() % kMostOpenRuns == kMostOpenRuns - 1) RETURN_IF_ERROR(AwaitAllRuns());
    const char* program = runs.size() + 1 < parts.size() ? kAccumulateProgram : kTrainProgram;
    runs.push_back({programs, group_->StartProgram(CallOf(*programs, program), values,
                                                   absl::StrCat("step ", step))});
  }
  return absl::OkStatus();
}

absl::StatusOr<StepResult> RunningJob::Wait() {
  RETURN_IF_ERROR(CheckPending(kTrainProgram));
  RETURN_IF_ERROR(AwaitRuns(pending_.front()));
  ASSIGN_OR_RETURN(StepResult result, FailUnlessOk(EndStep()));
  EndBackgroundSave(/*waits=*/false).IgnoreError();  // The next call tells of it.
  return result;
}

absl::StatusOr<StepResult> RunningJob::EndStep() {
  const Pending& first = pending_.front();
  std::map<std::string, JoinedNumber> numbers;
  ExpertLoad load;
  for (const BatchRun& each : first.runs) {
    ASSIGN_OR_RETURN(const Evaluation loss,
                     LossIn(*each.fetches, WeightOfBatch(each.programs->plan())));
    for (const auto& [name, value] : *each.fetches) {
      if (!AddToLoad(name, value, load)) numbers[name].Add({value, loss.count});
    }
  }
  std::map<std::string, double> metrics;
  for (const auto& [name, number] : numbers) {
    if (!absl::StartsWith(name, kMetricFetchPrefix)) continue;
    metrics[name.substr(kMetricFetchPrefix.size())] = number.In(plan_);
  }
  const BatchRun& last = first.runs.back();
  RETURN_IF_ERROR(CheckFetched(*last.fetches, {kGradNormFetch, kUpdatedFetch}));
  StepResult result = {.step = ++position_.steps,
                       .loss = numbers[kLossFetch].In(plan_),
                       .grad_norm = last.fetches->at(kGradNormFetch),
                       .lr = first.lr,
                       .skipped = last.fetches->at(kUpdatedFetch) == 0,
                       .seconds = step_clock_.Restart(),
                       .metrics = std::move(metrics),
                       .expert_load = std::move(load)};
  if (last.programs->number == 0) WatchPace(last.run, result.seconds);
  EndFirstPending();
  RETURN_IF_ERROR(CountNonFinite(result));
  return result;
}

// Devices that share cores slow each other down as the scheduler pleases.
void RunningJob::WatchPace(const ProgramRun& run, double seconds) {
  if (group_->lease().cores_are_shared()) return;
  std::map<DeviceId, double> compute_seconds;
  for (const auto& [host, response] : run.responses()) {
    for (const auto& [device, taken] : response->compute_seconds()) {
      compute_seconds[DeviceId(device)] = taken;
    }
  }
  slow_hosts_.AddStep(seconds, compute_seconds);
}

// A step without labels says nothing either way.
absl::Status RunningJob::CountNonFinite(const StepResult& result) {
  if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
    if (!result.skipped) position_.non_finite_steps = 0;
  } else if (position_.non_finite_steps++ >= Job::kMaxNonFiniteSteps - 1 &&
             attempts_->options().fails_when_not_finite) {
    return absl::AbortedError(absl::StrCat(
        "stopped at step ", result.step, ": the loss or the gradients were not finite in ",
        Job::kMaxNonFiniteSteps, " steps in a row; lower the learning rate, or look for NaN and ",
        "infinity in the data"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Evaluation> RunningJob::Evaluate(const NamedTensors& batch) {
  RETURN_IF_ERROR(CheckCan(kEvaluateProgram));
  RETURN_IF_ERROR(CheckIdle());
  const absl::StatusOr<SharedPrograms> programs =
      At("the batch", ProgramsFor({batch}, /*accumulates=*/false));
  if (programs.ok()) return EvaluateWith(**programs, batch);
  if (!LacksOnlyRows(batch) || plan_.needs_whole_batches()) return programs.status();
  return EvaluateByFilling(plan_, batch, [this](const NamedTensors& filled) {
    return EvaluateWith(*programs_.first(), filled);
  });
}

absl::StatusOr<ProgramRun> RunningJob::StartAside(const Programs& programs, const char* program,
                                                  const NamedTensors& batch) {
  if (FindProgram(programs.plan(), program) == nullptr) {
    return InvalidArgument("the batch's variant cannot ", program);
  }
  InputValues values = attempts_->settings().WithoutTraining(programs.plan(), position_.steps);
  RETURN_IF_ERROR(At("the batch", AddBatch(programs.plan(), batch, values)));
  BalanceRows(programs.plan(), values);
  RETURN_IF_ERROR(Load(programs));
  return group_->StartProgram(CallOf(programs, program), values, "evaluation",
                              programs.outputs.requests());
}

absl::StatusOr<NamedTensors> RunningJob::InferVariant(const Batch& batch) {
  ASSIGN_OR_RETURN(const SharedPrograms programs,
                   At("the batch", ProgramsFor(batch, /*accumulates=*/false)));
  ASSIGN_OR_RETURN(ProgramRun run, StartAside(*programs, kInferProgram, batch.tensors));
  RETURN_IF_ERROR(FailUnlessOk(run.Wait()).status());
  return FailUnlessOk(programs->outputs.Join(run.responses(), programs->plan().batch()));
}

// As the first of a step's batches, it leaves its gradients in the workspace.
absl::StatusOr<double> RunningJob::ReadGradients(const Batch& batch, const StateSink& sink) {
  RETURN_IF_ERROR(CheckCan(kTrainProgram));
  RETURN_IF_ERROR(CheckIdle());
  ASSIGN_OR_RETURN(const SharedPrograms programs,
                   At("the batch", ProgramsFor(batch, /*accumulates=*/true)));
  ASSIGN_OR_RETURN(ProgramRun run, StartAside(*programs, kAccumulateProgram, batch.tensors));
  ASSIGN_OR_RETURN(const Fetches fetches, FailUnlessOk(run.Wait()));
  RETURN_IF_ERROR(ReadInto(sink, [&](const StateSink& own) {
    return ModelState::DownloadGradients(programs->plan(), *group_, own);
  }));
  ASSIGN_OR_RETURN(const Evaluation loss, FailUnlessOk(LossIn(fetches, 1)));
  return loss.loss;
}

absl::StatusOr<Evaluation> RunningJob::EvaluateWith(const Programs& programs,
                                                    const NamedTensors& batch) {
  ASSIGN_OR_RETURN(ProgramRun run, StartAside(programs, kEvaluateProgram, batch));
  ASSIGN_OR_RETURN(const Fetches fetches, FailUnlessOk(run.Wait()));
  const double weight_of_a_row = WeightOfBatch(plan_) / static_cast<double>(plan_.batch());
  return FailUnlessOk(LossIn(fetches, WeightOfBatch(programs.plan()) / weight_of_a_row));
}

absl::Status RunningJob::SubmitInference(const NamedTensors& batch) {
  RETURN_IF_ERROR(CheckCan(kInferProgram));
  absl::StatusOr<SharedPrograms> found =
      At("the batch", ProgramsFor({batch}, /*accumulates=*/false));
  if (!found.ok() && LacksOnlyRows(batch)) found = programs_.first();
  ASSIGN_OR_RETURN(const SharedPrograms programs, std::move(found));
  InputValues values = attempts_->settings().WithoutTraining(programs->plan(), /*steps=*/0);
  ASSIGN_OR_RETURN(const int64_t rows,
                   At("the batch", AddShortBatch(programs->plan(), batch, values)));
  RETURN_IF_ERROR(At("the batch", programs->outputs.CheckRows(rows)));
  RETURN_IF_ERROR(Load(*programs));
  ProgramRun run =
      group_->StartProgram(CallOf(*programs, kInferProgram), values,
                           absl::StrCat("batch ", NextStep()), programs->outputs.requests());
  pending_.push_back({.rows = rows});
  pending_.back().runs.push_back({programs, std::move(run)});
  return absl::OkStatus();
}

absl::StatusOr<NamedTensors> RunningJob::WaitForOutputs() {
  RETURN_IF_ERROR(CheckPending(kInferProgram));
  RETURN_IF_ERROR(AwaitRuns(pending_.front()));
  const BatchRun& only = pending_.front().runs.front();
  absl::StatusOr<NamedTensors> outputs =
      only.programs->outputs.Join(only.run.responses(), pending_.front().rows);
  EndFirstPending();
  ++position_.steps;
  return FailUnlessOk(std::move(outputs));
}

}  // namespace pipeshard
