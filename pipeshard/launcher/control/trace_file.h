// Chrome's trace format, which Perfetto opens. A device is a process there, and a stream a thread.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/proto/plan.pb.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

// The spans must be on one clock, and name instructions of the plan's train program. Times in the
// file are whole microseconds since the first span.
absl::Status WriteTraceFile(const std::string& path, const proto::Plan& plan,
                            absl::Span<const proto::StepTrace* const> parts);

}  // namespace pipeshard
