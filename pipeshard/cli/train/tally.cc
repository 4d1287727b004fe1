#include "pipeshard/cli/train/tally.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"

namespace pipeshard::cli {
namespace {

constexpr int64_t kSingleWarnings = 10;
constexpr double kWarningSeconds = 30;

}  // namespace

void Tally::Add(const StepResult& result) {
  ++steps_;
  seconds_ += result.seconds;
  if (!result.skipped) {
    if (!first_loss_) first_loss_ = result.loss;
    last_loss_ = result.loss;
  } else if (!std::isfinite(result.loss) || !std::isfinite(result.grad_norm)) {
    AddNonFinite(result.step);
  } else if (unlabelled_steps_++ == 0) {
    PrintWarning(absl::StrCat("step ", result.step, " was skipped: every label is -100"));
  }
  if (since_warning_.seconds() >= kWarningSeconds) FlushWarnings();
}

void Tally::AddNonFinite(int64_t step) {
  if (untold_steps_++ == 0) first_untold_ = step;
  last_untold_ = step;
  if (++non_finite_steps_ <= kSingleWarnings) FlushWarnings();
}

void Tally::FlushWarnings() {
  if (untold_steps_ == 0) return;
  PrintWarning(
      untold_steps_ == 1
          ? absl::StrCat("step ", last_untold_, " was skipped: its gradients are not finite")
          : absl::StrCat(untold_steps_, " of the steps from ", first_untold_, " to ", last_untold_,
                         " were skipped: their gradients are not finite"));
  untold_steps_ = 0;
  since_warning_.Restart();
}

absl::Status Tally::CheckLearnt() const {
  if (first_loss_ || non_finite_steps_ == 0) return absl::OkStatus();
  return absl::AbortedError(
      "no step changed the weights, since the gradients were not finite; look for NaN and "
      "infinity in the data and the model");
}

std::string Tally::ToString() const {
  std::string text = absl::StrFormat("Trained %s in %.1f s", Plural(steps_, "step"), seconds_);
  const int64_t skipped = unlabelled_steps_ + non_finite_steps_;
  if (skipped > 0) absl::StrAppend(&text, " (", skipped, " skipped)");
  if (first_loss_) absl::StrAppendFormat(&text, ": loss %#.5g -> %#.5g", *first_loss_, last_loss_);
  return text + "\n";
}

}  // namespace pipeshard::cli
