#include "pipeshard/launcher/control/failure_report.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/control/physical_mesh.h"

namespace pipeshard {
namespace {

constexpr std::chrono::milliseconds kStopAnswerTime(1500);
constexpr std::chrono::seconds kSurveyTime(3);
constexpr size_t kMaxWaitsShown = 12;
constexpr const char* kCutHostsPayload = "pipeshard/cut-hosts";

using CutLinks = std::set<std::pair<int, int>>;  // The lower host comes first.

template <typename Response>
struct Survey {
  std::map<int, Response> answers;  // By host.
  std::vector<int> silent;          // In order.
};

bool IsLossOrTimeout(const absl::Status& failure) {
  return absl::IsUnavailable(failure) || absl::IsDeadlineExceeded(failure);
}

// Calls each worker that is not known to be lost, and gives them `time` to answer.
template <typename Request, typename Response>
Survey<Response> AskRemaining(PhysicalMeshGroup& group, Method<Request, Response> method,
                              const Request& request, std::chrono::milliseconds time) {
  const std::unique_ptr<TaskSeries> series = group.NewSeries("explaining a failure");
  Survey<Response> survey;
  std::map<int, const Response*> responses;
  for (int host = 0; host < group.plan().devices_per_host_size(); ++host) {
    if (group.lease().FindFault(host)) {
      survey.silent.push_back(host);
    } else {
      responses[host] = &series->Send(host, method, request);
    }
  }
  for (const int host : series->EndWithin(time)) survey.silent.push_back(host);
  std::ranges::sort(survey.silent);
  for (const auto& [host, response] : responses) survey.answers[host] = *response;
  return survey;
}

// A lost worker explains more than any link, so with one there are none.
CutLinks FindCutLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& rendezvous) {
  const int hosts = rendezvous.addresses_size();
  for (int host = 0; host < hosts; ++host) {
    if (group.lease().FindFault(host)) return {};
  }
  const auto survey = AskRemaining(group, kFindSilentPeers, rendezvous, kSurveyTime);
  if (!survey.silent.empty()) return {};
  CutLinks links;
  for (const auto& [host, answer] : survey.answers) {
    for (const int peer : answer.hosts()) {
      if (peer >= 0 && peer < hosts) links.emplace(std::min(host, peer), std::max(host, peer));
    }
  }
  return links;
}

// The host with the most cut links; of equals, the last.
int MostCutHost(const CutLinks& links) {
  std::map<int, int> counts;
  for (const auto& [first, second] : links) {
    ++counts[first];
    ++counts[second];
  }
  const auto by_count = [](const auto& left, const auto& right) {
    return left.second < right.second;
  };
  return std::max_element(counts.rbegin(), counts.rend(), by_count)->first;
}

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
  if (!IsLossOrTimeout(failure)) return failure;
  const auto [answers, silent] = AskRemaining(group, kStopJob, proto::Done(), kStopAnswerTime);
  std::vector<std::string> waits;
  for (const auto& [host, answer] : answers) {
    waits.insert(waits.end(), answer.waits().begin(), answer.waits().end());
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

absl::Status ReportCutLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& rendezvous,
                            const absl::Status& failure) {
  if (!IsLossOrTimeout(failure)) return failure;
  CutLinks links = FindCutLinks(group, rendezvous);
  if (links.empty()) return failure;
  std::string message(failure.message());
  proto::Hosts cut;
  while (!links.empty()) {
    const int host = MostCutHost(links);
    std::vector<int> peers;
    std::erase_if(links, [&](const std::pair<int, int>& link) {
      if (link.first != host && link.second != host) return false;
      peers.push_back(link.first == host ? link.second : link.first);
      return true;
    });
    cut.add_hosts(host);
    absl::StrAppend(&message, "\n  host ", host, " (", rendezvous.addresses(host),
                    ") is cut off from ", peers.size() == 1 ? "host " : "hosts ",
                    absl::StrJoin(peers, ", "));
  }
  absl::Status status = absl::UnavailableError(message);
  status.SetPayload(kCutHostsPayload, absl::Cord(cut.SerializeAsString()));
  return status;
}

std::vector<int> HostsCutFromPeers(const absl::Status& failure) {
  proto::Hosts cut;
  const absl::Cord payload = failure.GetPayload(kCutHostsPayload).value_or(absl::Cord());
  if (!cut.ParseFromString(std::string(payload))) return {};
  return {cut.hosts().begin(), cut.hosts().end()};
}

}  // namespace pipeshard
