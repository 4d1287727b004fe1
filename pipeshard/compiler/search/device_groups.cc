#include "pipeshard/compiler/search/device_groups.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/cost/link_cost.h"

namespace pipeshard {
namespace {

enum class Level { kKinds, kHosts, kDevices };

// The longest runs of devices that are alike at that level.
Division RunsAt(Level level, const VirtualMesh& mesh, Interval devices) {
  Division runs;
  for (auto position = static_cast<int>(devices.begin); position < devices.end; ++position) {
    const int host = mesh.host(position);
    const int before = mesh.host(std::max(position - 1, 0));
    const bool is_alike =
        level != Level::kDevices &&
        (host == before || (level == Level::kKinds &&
                            mesh.cluster().DeviceOf(host) == mesh.cluster().DeviceOf(before)));
    if (runs.empty() || !is_alike) runs.push_back({position, position});
    ++runs.back().end;
  }
  return runs;
}

// Joins neighbouring runs into `parts` of about equal size.
Division Join(const Division& runs, int parts) {
  Division joined;
  auto next = runs.begin();
  for (int left = parts; left > 0; --left) {
    const int64_t goal = CeilDiv(runs.back().end - next->begin, left);
    Interval part = *next++;
    while (runs.end() - next >= left && (left == 1 || 2 * part.size() + next->size() <= 2 * goal))
      part.end = next++->end;
    joined.push_back(part);
  }
  return joined;
}

Division DivideAt(Level level, const VirtualMesh& mesh, Interval devices, int parts) {
  const Division runs = RunsAt(level, mesh, devices);
  if (parts <= std::ssize(runs)) return Join(runs, parts);
  std::vector<int> shares(runs.size(), 1);
  for (auto given = std::ssize(runs); given < parts; ++given) {
    size_t most = 0;  // The run whose parts are largest.
    for (size_t run = 1; run < runs.size(); ++run) {
      if (runs[run].size() * shares[most] > runs[most].size() * shares[run]) most = run;
    }
    ++shares[most];
  }
  Division division;
  for (size_t run = 0; run < runs.size(); ++run) {
    const Level finer = level == Level::kKinds ? Level::kHosts : Level::kDevices;
    std::ranges::copy(DivideAt(finer, mesh, runs[run], shares[run]), std::back_inserter(division));
  }
  return division;
}

}  // namespace

std::vector<Division> Divide(const VirtualMesh& mesh, Interval devices, int parts) {
  std::vector<Division> divisions;
  for (Level level : {Level::kKinds, Level::kHosts, Level::kDevices}) {
    // Meshes that straddle hosts are tried only if they are all of one size.
    if (level == Level::kDevices && devices.size() % parts != 0) continue;
    Division division = DivideAt(level, mesh, devices, parts);
    if (std::ranges::count(divisions, division) == 0) divisions.push_back(std::move(division));
  }
  return divisions;
}

std::vector<Interval> UsefulRuns(const VirtualMesh& mesh) {
  const Interval all = {0, mesh.size()};
  std::vector<Interval> runs = {all};
  const auto add = [&](Interval run) {
    if (run.size() > 0 && std::ranges::count(runs, run) == 0) runs.push_back(run);
  };
  for (const Interval& kind : RunsAt(Level::kKinds, mesh, all)) {
    add({0, kind.begin});
    add({kind.end, all.end});
    add(kind);
    const Division hosts = RunsAt(Level::kHosts, mesh, kind);
    for (size_t count = std::bit_floor(hosts.size()); count > 0; count /= 2)
      add({kind.begin, hosts[count - 1].end});
    const Interval largest = std::ranges::max(hosts, {}, &Interval::size);
    add(largest);
    for (auto count = static_cast<int64_t>(std::bit_floor<uint64_t>(largest.size())); count > 0;
         count /= 2) {
      add({largest.begin, largest.begin + count});
    }
  }
  return runs;
}

VirtualMesh PartOf(const VirtualMesh& mesh, Interval devices) {
  return mesh.Part({static_cast<int>(devices.begin), static_cast<int>(devices.end)}).value();
}

DeviceSpec WeakestDevice(const VirtualMesh& mesh, Interval devices) {
  const auto first = static_cast<int>(devices.begin);
  DeviceSpec weakest = mesh.cluster().DeviceOf(mesh.host(first));
  if (mesh.cluster().device_of_host.empty()) return weakest;
  for (int position = first + 1; position < devices.end; ++position) {
    const DeviceSpec& device = mesh.cluster().DeviceOf(mesh.host(position));
    int64_t memory = weakest.memory_bytes;
    if (memory == 0 || (device.memory_bytes > 0 && device.memory_bytes < memory))
      memory = device.memory_bytes;
    if (device.flops_per_second < weakest.flops_per_second) weakest = device;
    weakest.memory_bytes = memory;
  }
  return weakest;
}

std::vector<GroupLinks> LinksOf(const VirtualMesh& mesh, const AxisSizes& shape) {
  std::vector<int> hosts(mesh.size());
  for (int position = 0; position < mesh.size(); ++position) hosts[position] = mesh.host(position);
  std::vector<GroupLinks> links(size_t{1} << shape.size());
  for (MeshAxes axes = 1; axes < std::ssize(links); ++axes) {
    const DeviceGroups groups = GroupsAlong(hosts, shape, axes);
    links[axes].gathering = CollectiveTraffic(groups, mesh.cluster()).link;
    if (!std::has_single_bit(static_cast<unsigned>(axes))) continue;
    links[axes].all_to_all = CollectiveTraffic(groups, mesh.cluster(), /*is_all_to_all=*/true).link;
  }
  return links;
}

std::vector<GroupLinks> EvenLinksOf(const Cluster& cluster, int per_host, const AxisSizes& shape) {
  AxisSizes on_host = shape;
  for (size_t axis = shape.size(); axis-- > 0;) {
    on_host[axis] = std::min(shape[axis], per_host);
    per_host /= on_host[axis];
  }
  std::vector<GroupLinks> links(size_t{1} << shape.size());
  for (MeshAxes axes = 1; axes < std::ssize(links); ++axes) {
    const EvenGroups groups = {GroupSize(shape, axes), GroupSize(on_host, axes),
                               GroupSize(on_host, kAllAxes ^ axes)};
    links[axes] = {LinkOf(groups, cluster, /*is_all_to_all=*/false),
                   LinkOf(groups, cluster, /*is_all_to_all=*/true)};
  }
  return links;
}

}  // namespace pipeshard
