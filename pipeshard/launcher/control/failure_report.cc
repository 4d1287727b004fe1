#include "pipeshard/launcher/control/failure_report.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/control/physical_mesh.h"

namespace pipeshard {
namespace {

constexpr Method<proto::Done, proto::Waits> kStopJob = {"StopJob"};
constexpr std::chrono::milliseconds kStopAnswerTime(1500);
constexpr size_t kMaxWaitsShown = 12;

// A large job has too many waits to read. Nearest to the cause are a device that waits for nobody,
// and one that waits for a silent host.
void KeepNearestToCause(std::vector<std::string>& waits, const std::vector<int>& silent) {
  if (waits.size() <= kMaxWaitsShown) return;
  std::stable_partition(waits.begin(), waits.end(), [&](const std::string& wait) {
    if (!absl::StrContains(wait, " waits for ")) return !absl::EndsWith(wait, " is unfinished");
    return std::ranges::any_of(silent, [&](int host) {
      return absl::StrContains(wait, absl::StrCat(" on host ", host, ")"));
    });
  });
  const auto others = static_cast<int64_t>(waits.size() - kMaxWaitsShown);
  waits.resize(kMaxWaitsShown);
  waits.push_back("and " + Plural(others, "more device"));
}

}  // namespace

absl::Status StopAndReport(PhysicalMeshGroup& group, const absl::Status& failure) {
  if (!absl::IsUnavailable(failure) && !absl::IsDeadlineExceeded(failure)) return failure;
  const std::unique_ptr<TaskSeries> series = group.NewSeries("stopping the job");
  std::vector<const proto::Waits*> answers;
  std::vector<int> silent;
  for (int host = 0; host < group.plan().devices_per_host_size(); ++host) {
    if (group.lease().FindFault(host)) {
      silent.push_back(host);
    } else {
      answers.push_back(&series->Send(host, "stop", kStopJob, proto::Done()));
    }
  }
  for (const int host : series->EndWithin(kStopAnswerTime)) silent.push_back(host);
  std::ranges::sort(silent);

  std::vector<std::string> waits;
  for (const proto::Waits* answer : answers) {
    waits.insert(waits.end(), answer->waits().begin(), answer->waits().end());
  }
  KeepNearestToCause(waits, silent);
  std::string message(failure.message());
  if (!silent.empty())
    absl::StrAppend(&message, "\n  silent hosts:   ", absl::StrJoin(silent, ", "));
  if (!waits.empty()) {
    absl::StrAppend(&message, "\n  unfinished devices:\n    ", absl::StrJoin(waits, "\n    "));
  }
  return {silent.empty() ? failure.code() : absl::StatusCode::kUnavailable, message};
}

}  // namespace pipeshard
