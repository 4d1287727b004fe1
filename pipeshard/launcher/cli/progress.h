#pragma once

#include <cstdint>

#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/stopwatch.h"

namespace pipeshard::cli {

// Shows how far training is: as a bar on a terminal, and otherwise as a line now and then.
class Progress {
 public:
  explicit Progress(int64_t steps) : steps_(steps) {}

  void Show(const StepResult& result);

 private:
  int64_t steps_;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace pipeshard::cli
