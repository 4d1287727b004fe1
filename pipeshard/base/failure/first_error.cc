#include "pipeshard/base/failure/first_error.h"

namespace pipeshard {

void FirstError::Report(const absl::Status& outcome) {
  if (outcome.ok()) return;
  {
    const std::lock_guard lock(reporting_);
    if (is_set_) return;
    error_ = outcome;
    is_set_ = true;
  }
  clean_ups_.request_stop();
}

absl::Status FirstError::Conclude(const absl::Status& outcome) {
  Report(outcome);
  return status();
}

}  // namespace pipeshard
