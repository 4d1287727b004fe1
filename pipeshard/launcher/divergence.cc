#include "pipeshard/launcher/divergence.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/short_batches.h"

namespace pipeshard {
namespace {

// By what factor a batch's loss must have risen: in one update, for steps that are not finite to be
// blamed on the weights; and since the first step, for a finite loss to be beyond repair.
constexpr double kJump = 10;
constexpr double kExplosion = 100;

bool HasRisen(double from, double to, double factor) {
  return !(to <= factor * (std::abs(from) + 1));
}

absl::Status Divergence(int64_t step, absl::string_view sign) {
  return absl::AbortedError(
      absl::StrCat("stopped at step ", step, ": ", sign,
                   "; lower the learning rate, or look for NaN and infinity in the data"));
}

absl::Status LossRose(const Job& job, const StepResult& then, double now) {
  return Divergence(job.steps(),
                    absl::StrFormat("training has diverged, since the loss on the rows of step %d "
                                    "has gone from %.5g to %.5g",
                                    then.step, then.loss, now));
}

absl::StatusOr<double> LossOf(Job& job, const std::vector<NamedTensors>& batches) {
  MeanOfLosses losses;
  for (const NamedTensors& batch : batches) {
    ASSIGN_OR_RETURN(const Evaluation loss, job.Evaluate(batch));
    losses.Add(loss);
  }
  return losses.mean().loss;
}

}  // namespace

void DivergenceCheck::Add(const StepResult& result, std::vector<NamedTensors> batches) {
  if (result.skipped) return;
  last_ = {result, std::move(batches)};
  if (!first_) first_ = last_;
}

absl::Status DivergenceCheck::CheckFiniteSteps(const Job& job) {
  if (job.non_finite_steps() < Job::kMaxNonFiniteSteps) return absl::OkStatus();
  return Divergence(job.steps(), absl::StrCat("the loss or the gradients were not finite in ",
                                              job.non_finite_steps(), " steps in a row"));
}

absl::Status DivergenceCheck::CheckWeights(Job& job, bool is_strict) const {
  if (!last_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const double now, LossOf(job, last_->batches));
  if (!std::isfinite(now) ||
      (job.non_finite_steps() > 0 && HasRisen(last_->result.loss, now, kJump))) {
    return LossRose(job, last_->result, now);
  }
  const double start = first_->result.loss;
  if (!HasRisen(start, now, kExplosion)) return absl::OkStatus();
  if (!is_strict && !HasRisen(start, last_->result.loss, kExplosion)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const double again, LossOf(job, first_->batches));
  return HasRisen(start, again, kExplosion) ? LossRose(job, first_->result, again)
                                            : absl::OkStatus();
}

}  // namespace pipeshard
