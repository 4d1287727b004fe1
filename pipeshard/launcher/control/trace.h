// The timeline of a job's steps, as its workers timed them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/proto/plan.pb.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

// How far a worker's clock is ahead of the launcher's, as far as answers to calls can tell.
class ClockOffset {
 public:
  // The worker read its clock between the launcher's two readings.
  void AddReading(int64_t asked, int64_t worker, int64_t answered);
  // Exactly 0 if the readings allow it, as they do on one machine. It needs a reading.
  int64_t nanoseconds() const;

 private:
  int64_t least_ = INT64_MIN;
  int64_t most_ = INT64_MAX;
};

// Keeps the first step and the latest few, and fewer of those if they are long.
class Trace {
 public:
  static constexpr int kLatestSteps = 8;
  static constexpr int64_t kMaxSpans = 1'000'000;

  // `plan` must outlive the trace. The offsets are by host.
  Trace(const proto::Plan& plan, std::vector<ClockOffset> offsets)
      : plan_(plan), offsets_(std::move(offsets)) {}

  // Workers count their steps from 1. This says how many the job had taken before they started.
  void StartAfter(int64_t steps) { earlier_steps_ = steps; }

  // Replaces what that host has told of that step. Refuses spans that the plan does not have.
  absl::Status Add(int host, proto::StepTrace part);

  // Writes Chrome's trace format. The file appears whole or not at all.
  absl::Status Write(const std::string& path) const;

 private:
  using Step = std::map<int, proto::StepTrace>;  // By host, on the launcher's clock.

  int64_t CountSpans() const;

  const proto::Plan& plan_;
  std::vector<ClockOffset> offsets_;
  int64_t earlier_steps_ = 0;
  std::map<int64_t, Step> steps_;
};

}  // namespace pipeshard
