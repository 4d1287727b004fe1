#include "pipeshard/compiler/search/transfers.h"

#include <algorithm>
#include <map>
#include <set>

namespace pipeshard {
namespace {

// The hosts whose links a stage's inputs take. Of a mesh on several hosts, the first stands for
// all.
std::set<int> HostsInto(int stage, const Pipeline& pipeline) {
  const VirtualMesh& from = pipeline.meshes[pipeline.shape.MeshOf(stage - 1)].devices;
  const VirtualMesh& to = pipeline.meshes[pipeline.shape.MeshOf(stage)].devices;
  if (&from == &to || LinkBetween(from, to).hosts == 0) return {};
  return {from.host(0), to.host(0)};
}

}  // namespace

CutLink LinkBetween(const VirtualMesh& a, const VirtualMesh& b) {
  if (a.host(0) == b.host(b.size() - 1) && a.host(a.size() - 1) == b.host(0)) return {&a.cluster()};
  return {&a.cluster(),
          static_cast<int>(std::min(a.devices_per_host().size(), b.devices_per_host().size()))};
}

PlaceCrossings::PlaceCrossings(const Module& module, const Chain& chain)
    : of_place_(chain.places.size()) {
  const auto place_of = [&](int link) {
    return static_cast<int>(std::ranges::upper_bound(chain.places, link) - chain.places.begin()) -
           1;
  };
  std::map<int, std::vector<int>> readers;  // By value.
  for (int link = 0; link < chain.size(); ++link) {
    for (const int value : module.node(chain.links[link]).operands) {
      const int maker = chain.link_of[module.value(value).node];
      if (maker != Chain::kUnanchored && place_of(maker) < place_of(link))
        readers[value].push_back(place_of(link));
    }
  }
  for (auto& [value, places] : readers) {
    for (int place = place_of(chain.link_of[module.value(value).node]) + 1; place <= places.back();
         ++place)
      of_place_[place].push_back(static_cast<int>(crossings_.size()));
    crossings_.push_back(
        {static_cast<double>(module.value(value).type.bytes()), std::move(places)});
  }
}

double PlaceCrossings::CopiesInto(int stage, const std::vector<int>& cuts) const {
  double once = 0;
  double all = 0;
  for (const int index : of_place_[cuts[stage]]) {
    const auto& [bytes, readers] = crossings_[index];
    once += bytes;
    for (auto reader = std::ranges::lower_bound(readers, cuts[stage]); reader != readers.end();) {
      all += bytes;
      reader = std::ranges::lower_bound(readers, *std::ranges::upper_bound(cuts, *reader));
    }
  }
  return once > 0 ? all / once : 1;
}

SharedLinks ShareLinks(const Pipeline& pipeline) {
  const double latency = pipeline.meshes.front().devices.cluster().between_hosts.latency_seconds;
  std::map<int, double> busy;  // By host. Gradients come back, so it holds for both directions.
  double busiest = 0;
  double work = 0;
  for (int stage = 0; stage < pipeline.shape.stages; ++stage) {
    const StageTimes& times = pipeline.times[stage];
    work += times.forward + times.backward;
    for (const int host : stage > 0 ? HostsInto(stage, pipeline) : std::set<int>())
      busiest = std::max(busiest, busy[host] += times.transfer - latency);
  }
  SharedLinks shared = {pipeline.times, busiest};
  const double pace = std::max(busiest, work / pipeline.shape.meshes);
  for (int stage = 1; stage < pipeline.shape.stages && busiest > 0; ++stage) {
    double& seconds = shared.times[stage].transfer;
    double others = 0;
    for (const int host : HostsInto(stage, pipeline))
      others = std::max(others, busy[host] - seconds);
    seconds += seconds * others / pace;
  }
  return shared;
}

}  // namespace pipeshard
