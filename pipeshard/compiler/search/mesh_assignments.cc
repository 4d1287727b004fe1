#include "pipeshard/compiler/search/mesh_assignments.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "pipeshard/base/units.h"
#include "pipeshard/compiler/search/device_groups.h"

namespace pipeshard {
namespace {

constexpr int kMostChosenMeshes = 128;
// Up to this many meshes, every count is tried, and not only those that divide the devices.
constexpr int kFewMeshes = 8;

std::vector<MeshAssignment::Scheduling> SchedulingsFor(const Request& request, int meshes,
                                                       int places) {
  std::vector schedules = {Schedule::k1F1B};
  if (meshes > 1)
    schedules.insert(schedules.end(),
                     {Schedule::kZeroBubbleH1, Schedule::kInterleaved, Schedule::kZeroBubbleV});
  if (request.joins()) {
    std::ranges::replace(schedules, Schedule::k1F1B, Schedule::kGPipe);
    std::erase_if(schedules, SplitsBackward);
  }
  if (meshes == 1 && request.stages > 1) schedules = {Schedule::kInterleaved};
  if (request.given.schedule) schedules = {*request.given.schedule};
  std::vector<MeshAssignment::Scheduling> schedulings;
  for (Schedule schedule : schedules) {
    const int stages = request.stages.value_or(SharesMeshes(schedule) ? 2 * meshes : meshes);
    const bool is_allowed = SharesMeshes(schedule) == (stages > meshes) && stages <= places &&
                            int64_t{stages} * request.given.microbatches.value_or(1) <= kMaxPasses;
    if (is_allowed) schedulings.push_back({schedule, stages});
  }
  return schedulings;
}

std::vector<int> MeshCounts(const Request& request, int devices) {
  if (request.stages) {
    const bool shares =
        request.given.schedule ? SharesMeshes(*request.given.schedule) : *request.stages > devices;
    int meshes = std::min(shares ? *request.stages / 2 : *request.stages, devices);
    while (*request.stages % meshes != 0) --meshes;
    return {meshes};
  }
  // Asked to shard, each mesh gets at least two devices to shard over.
  const int most =
      std::min(request.uses_every_device() ? std::max(devices / 2, 1) : devices, kMostChosenMeshes);
  std::vector<int> counts;
  for (int meshes = 1; meshes <= most; ++meshes) {
    if (devices % meshes == 0 || meshes <= kFewMeshes) counts.push_back(meshes);
  }
  return counts;
}

std::vector<ByMesh<Candidate::Mesh>> GivenMeshes(const Request& request) {
  ByMesh<Candidate::Mesh> meshes;
  int64_t next = 0;
  for (const auto& [rows, columns] : request.given.meshes) {
    meshes.push_back({{next, next + int64_t{rows} * columns}, columns});
    next = meshes.back().devices.end;
  }
  return {meshes};
}

// All meshes of a division get the same width, as far as their sizes allow.
void AddLogicalMeshes(const Request& request, const VirtualMesh& mesh, const Division& division,
                      std::vector<ByMesh<Candidate::Mesh>>& all) {
  for (int columns :
       ColumnChoices(request, PartOf(mesh, std::ranges::max(division, {}, &Interval::size)))) {
    ByMesh<Candidate::Mesh>& meshes = all.emplace_back();
    for (const Interval& devices : division) {
      const auto width = static_cast<int>(std::gcd(devices.size(), columns));
      // A single row is the same as a single column, unless the axes were told apart.
      const bool is_line =
          width == devices.size() && !request.given.column_sharding && request.given.values.empty();
      meshes.push_back({devices, is_line ? 1 : width});
    }
  }
}

std::vector<ByMesh<Candidate::Mesh>> ChosenMeshes(const Request& request, const VirtualMesh& mesh) {
  std::vector<ByMesh<Candidate::Mesh>> all;
  for (const Interval& run :
       request.uses_every_device() ? std::vector{Interval{0, mesh.size()}} : UsefulRuns(mesh)) {
    std::set<int> counts;
    std::ranges::copy(MeshCounts(request, static_cast<int>(run.size())),
                      std::inserter(counts, counts.end()));
    const auto hosts = static_cast<int>(PartOf(mesh, run).devices_per_host().size());
    if (!request.stages && hosts <= *counts.rbegin()) counts.insert(hosts);
    for (int count : counts) {
      for (const Division& division : Divide(mesh, run, count))
        AddLogicalMeshes(request, mesh, division, all);
    }
  }
  return all;
}

// The most devices of a mesh over which only the batch may be split.
int64_t WidestBatchSplit(const Request& request, const ByMesh<Candidate::Mesh>& meshes) {
  int64_t widest = 1;
  for (const Candidate::Mesh& mesh : meshes) {
    widest = std::max(widest, (request.SplitsOnlyRows(0) ? mesh.devices.size() / mesh.columns : 1) *
                                  (request.SplitsOnlyRows(1) ? mesh.columns : 1));
  }
  return widest;
}

}  // namespace

std::vector<int> ColumnChoices(const Request& request, const VirtualMesh& devices) {
  const bool tells_axes_apart = request.given.column_sharding || !request.given.values.empty();
  if (!tells_axes_apart && request.SplitsOnlyRows(0)) return {1};
  // The columns carry the heavy traffic, so they stay within a host, or within a few small ones.
  constexpr int kWidestAcrossHosts = 8;
  const int widest = std::max(std::ranges::max(devices.devices_per_host()), kWidestAcrossHosts);
  std::vector<int> choices;
  for (int columns = 1; columns <= devices.size(); ++columns) {
    const bool is_line = columns == devices.size();
    if (devices.size() % columns == 0 &&
        (columns == 1 || (is_line ? tells_axes_apart : columns <= widest)))
      choices.push_back(columns);
  }
  // A sharding that was given for the columns must have some to work on.
  if (request.given.column_sharding && choices.size() > 1) choices.erase(choices.begin());
  if (request.given.column_sharding && request.given.sharding && choices.size() > 1)
    choices.pop_back();
  return choices;
}

absl::StatusOr<std::vector<MeshAssignment>> MeshAssignmentsFor(const Request& request,
                                                               const VirtualMesh& mesh,
                                                               int places) {
  std::vector<MeshAssignment> assignments;
  absl::Status refusal;
  for (ByMesh<Candidate::Mesh>& meshes :
       request.given.meshes.empty() ? ChosenMeshes(request, mesh) : GivenMeshes(request)) {
    if (const int64_t widest = WidestBatchSplit(request, meshes); widest > request.batch) {
      refusal.Update(InvalidArgument("cannot split the batch over a stage's ", widest,
                                     " devices: it has ", Plural(request.batch, "row")));
      continue;
    }
    std::vector<MeshAssignment::Scheduling> schedulings =
        SchedulingsFor(request, static_cast<int>(meshes.size()), places);
    if (!schedulings.empty()) assignments.push_back({std::move(meshes), std::move(schedulings)});
  }
  if (!assignments.empty()) return assignments;
  return refusal.ok()
             ? InvalidArgument("the model has too few ops for the stages that these meshes need")
             : refusal;
}

}  // namespace pipeshard
