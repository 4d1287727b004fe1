#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"
#include "pipeshard/base/stopwatch.h"

namespace pipeshard::cli {

// Shows how far a run is: as a bar on a terminal, and otherwise as a line now and then.
class Progress {
 public:
  // Counts a `unit`, such as "step". The first `done` of them were done before.
  Progress(const char* unit, int64_t done, int64_t last) : unit_(unit), done_(done), last_(last) {}

  // `detail` ends in its own spaces.
  void Show(int64_t count, absl::string_view detail = "");

 private:
  const char* unit_;
  int64_t done_;
  int64_t last_;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace pipeshard::cli
