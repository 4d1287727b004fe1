#include "pipeshard/launcher/control/trace.h"

#include <algorithm>
#include <numeric>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/control/trace_file.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

bool IsInPlan(const proto::Plan& plan, const std::vector<DevicePlace>& places,
              const proto::StepTrace::Span& span) {
  if (span.device() < 0 || span.device() >= std::ssize(places)) return false;
  const MeshId mesh = places[span.device()].mesh;
  return mesh.valid() && span.instruction() >= 0 && span.first_kernel() >= 0 &&
         span.instruction() < MeshOf(ProgramOfSteps(plan), mesh).instructions_size();
}

}  // namespace

void ClockOffset::AddReading(int64_t asked, int64_t worker, int64_t answered) {
  least_ = std::max(least_, worker - answered);
  most_ = std::min(most_, worker - asked);
}

int64_t ClockOffset::nanoseconds() const {
  return least_ <= 0 && most_ >= 0 ? 0 : std::midpoint(least_, most_);
}

absl::Status Trace::Add(int host, proto::StepTrace part) {
  if (part.spans().empty()) return absl::OkStatus();
  const std::vector<DevicePlace> places = DevicePlaces(plan_);
  const int64_t offset = offsets_[host].nanoseconds();
  for (proto::StepTrace::Span& span : *part.mutable_spans()) {
    if (!IsInPlan(plan_, places, span)) {
      return absl::InternalError(absl::StrCat("host ", host, " sent the trace of another plan"));
    }
    span.set_begin(span.begin() - offset);
    span.set_end(span.end() - offset);
  }
  const int64_t step = earlier_steps_ + part.step();
  part.set_step(step);
  steps_[step][host] = std::move(part);
  while (steps_.size() > 2 && (steps_.size() > 1 + kLatestSteps || CountSpans() > kMaxSpans)) {
    steps_.erase(std::next(steps_.begin()));
  }
  return absl::OkStatus();
}

int64_t Trace::CountSpans() const {
  int64_t count = 0;
  for (const auto& [number, step] : steps_) {
    for (const auto& [host, part] : step) count += part.spans_size();
  }
  return count;
}

absl::Status Trace::Write(const std::string& path) const {
  std::vector<const proto::StepTrace*> parts;
  for (const auto& [number, step] : steps_) {
    for (const auto& [host, part] : step) parts.push_back(&part);
  }
  return WriteTraceFile(path, plan_, parts);
}

}  // namespace pipeshard
