#include "pipeshard/launcher/control/cut_links.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "pipeshard/launcher/control/physical_mesh.h"

namespace pipeshard {
namespace {

constexpr Method<proto::ConnectRequest, proto::Hosts> kFindSilentPeers = {"FindSilentPeers"};
constexpr std::chrono::seconds kSurveyTime(3);
constexpr const char* kCutHostsPayload = "pipeshard/cut-hosts";

using CutLinks = std::set<std::pair<int, int>>;  // The lower host comes first.

CutLinks SurveyLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& meeting) {
  const int hosts = meeting.addresses_size();
  for (int host = 0; host < hosts; ++host) {
    if (group.lease().FindFault(host)) return {};
  }
  const std::unique_ptr<TaskSeries> series = group.NewSeries("testing the links");
  std::vector<const proto::Hosts*> answers(hosts);
  for (int host = 0; host < hosts; ++host) {
    answers[host] = &series->Send(host, "test", kFindSilentPeers, meeting);
  }
  if (!series->EndWithin(kSurveyTime).empty()) return {};
  CutLinks links;
  for (int host = 0; host < hosts; ++host) {
    for (const int peer : answers[host]->hosts()) {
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

}  // namespace

absl::Status ReportCutLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& meeting,
                            const absl::Status& failure) {
  if (!absl::IsUnavailable(failure) && !absl::IsDeadlineExceeded(failure)) return failure;
  CutLinks links = SurveyLinks(group, meeting);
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
    absl::StrAppend(&message, "\n  host ", host, " (", meeting.addresses(host),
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
