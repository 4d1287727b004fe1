#include "pipeshard/compiler/search/mesh_assignments.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/search/device_groups.h"

namespace pipeshard {
namespace {

constexpr int kMostChosenMeshes = 128;
// Up to this many devices in a mesh, every size is tried for it and for every axis.
constexpr int kFewDevices = 16;
// A mesh on more hosts has a round number of devices for each replica, or takes all.
constexpr int64_t kMostOddHosts = 32;
// The most devices that the search lets split weights together.
constexpr int kWidestTensor = 64;
// The last axis carries the heavy traffic, so it stays within a host, or within a few small ones.
constexpr int kWidestAcrossHosts = 8;

AxisKind KindOf(const std::optional<Sharding>& sharding) {
  if (!sharding) return AxisKind::kAny;
  if (sharding == Sharding::kContext) return AxisKind::kContext;
  if (sharding == Sharding::kExpert) return AxisKind::kExpert;
  return sharding == Sharding::kTensor ? AxisKind::kTensor : AxisKind::kData;
}

std::vector<AxisKind> RowAndColumnKinds(const Parallelism& given) {
  return {KindOf(given.sharding),
          KindOf(given.column_sharding ? given.column_sharding : given.sharding)};
}

bool TellsAxesApart(const Parallelism& given) {
  return given.column_sharding || !given.values.empty() || !given.axes.empty();
}

std::vector<int> DivisorsOf(int number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor != 0) continue;
    divisors.push_back(divisor);
    if (divisor * divisor < number) divisors.push_back(number / divisor);
  }
  std::ranges::sort(divisors);
  return divisors;
}

// Whether fewer replicas would each have more rows.
bool IsUsefulForRows(int64_t replicas, int64_t batch) {
  return replicas == 1 || CeilDiv(batch, replicas - 1) > CeilDiv(batch, replicas);
}

std::vector<int> MeshCounts(const Request& request, int devices) {
  if (request.meshes > 0) return {request.meshes};
  if (request.stages) {
    const bool shares =
        request.given.schedule ? SharesMeshes(*request.given.schedule) : *request.stages > devices;
    int meshes = std::min(shares ? *request.stages / 2 : *request.stages, devices);
    while (*request.stages % meshes != 0) --meshes;
    return {meshes};
  }
  // Asked to shard, each mesh gets at least two devices to shard over.
  std::vector<int> counts(
      std::min(request.names_axes() ? std::max(devices / 2, 1) : devices, kMostChosenMeshes));
  std::iota(counts.begin(), counts.end(), 1);
  return counts;
}

// The axes after the first keep what they can of their sizes, and the first takes the rest.
Grid Resized(Grid grid, int devices) {
  for (size_t axis = grid.shape.size(); axis-- > 1;) {
    devices /= grid.shape[axis] = std::gcd(grid.shape[axis], devices);
  }
  grid.shape[0] = devices;
  return grid;
}

Grid WithoutNarrowAxes(const Grid& grid) {
  Grid wide;
  for (size_t axis = 0; axis < grid.shape.size(); ++axis) {
    if (grid.shape[axis] > 1) wide.Add(grid.kinds[axis], grid.shape[axis]);
  }
  return wide;
}

// The most devices of a mesh over which only the batch may be split.
int64_t WidestBatchSplit(const MeshAssignment& assignment) {
  int64_t widest = 1;
  for (const auto& [first, count, grid] : assignment) {
    int64_t devices = 1;
    for (size_t axis = 0; axis < grid.shape.size(); ++axis)
      devices *= AlwaysSplitsBatch(grid.kinds[axis]) ? grid.shape[axis] : 1;
    widest = std::max(widest, devices);
  }
  return widest;
}

// Meshes of one size and one kind of device become a run.
MeshAssignment RunsOf(const Division& division, const VirtualMesh& mesh) {
  MeshAssignment runs;
  for (const Interval& devices : division) {
    const bool is_alike = !runs.empty() && runs.back().first.size() == devices.size() &&
                          WeakestDevice(mesh, runs.back().first) == WeakestDevice(mesh, devices);
    if (is_alike) {
      ++runs.back().count;
    } else {
      runs.push_back({devices});
    }
  }
  return runs;
}

}  // namespace

int CountMeshes(const MeshAssignment& assignment) {
  int count = 0;
  for (const MeshRun& run : assignment) count += run.count;
  return count;
}

ByMesh<Candidate::Mesh> MeshesOf(const MeshAssignment& assignment) {
  ByMesh<Candidate::Mesh> meshes;
  for (const auto& [first, count, grid] : assignment) {
    for (int64_t i = 0; i < count; ++i)
      meshes.push_back({{first.begin + i * first.size(), first.end + i * first.size()}, grid});
  }
  return meshes;
}

MeshAssignments::MeshAssignments(const Request& request, const VirtualMesh& mesh,
                                 const ModelLimits& limits)
    : request_(request),
      mesh_(mesh),
      places_(limits.places),
      most_context_(limits.most_context),
      experts_(limits.experts),
      per_host_(std::ranges::max(mesh.devices_per_host())) {
  if (!request.given.meshes.empty()) {
    divisions_ = {WithGivenShapes().front()};
    return;
  }
  std::set<MeshAssignment> found;
  if (request.uses_every_device()) {
    AddWholeDivisions({0, mesh.size()}, found);
  } else {
    for (const Interval& run : UsefulRuns(mesh)) {
      AddWholeDivisions(run, found);
      AddEvenDivisions(run, found);
    }
  }
  std::ranges::copy_if(found, std::back_inserter(divisions_), [&](const MeshAssignment& division) {
    return !SchedulingsOf(CountMeshes(division)).empty();
  });
}

absl::StatusOr<MeshAssignments> MeshAssignments::Create(const Request& request,
                                                        const VirtualMesh& mesh,
                                                        const ModelLimits& limits) {
  MeshAssignments all(request, mesh, limits);
  int64_t narrowest = INT64_MAX;
  for (const MeshAssignment& division : all.divisions_) {
    if (all.SchedulingsOf(CountMeshes(division)).empty()) continue;
    for (const MeshAssignment& assignment : all.AllOf(division)) {
      const int64_t widest = WidestBatchSplit(assignment);
      if (widest <= request.batch) return all;
      narrowest = std::min(narrowest, widest);
    }
  }
  if (narrowest == INT64_MAX)
    return InvalidArgument("the model has too few ops for the stages that these meshes need");
  return InvalidArgument("cannot split the batch over a stage's ", narrowest,
                         request.stages ? "" : " or more", " devices: it has ",
                         Plural(request.batch, "row"));
}

// Divisions of all those devices, into meshes that may differ.
void MeshAssignments::AddWholeDivisions(Interval devices, std::set<MeshAssignment>& found) const {
  for (const int count : MeshCounts(request_, static_cast<int>(devices.size()))) {
    if (count > places_) break;
    for (const Division& division : Divide(mesh_, devices, count)) {
      const bool is_even = std::ranges::all_of(
          division, [&](Interval part) { return part.size() == division[0].size(); });
      if (is_even || request_.given.axes.empty()) found.insert(RunsOf(division, mesh_));
    }
  }
}

// Meshes of one size, as many as fit or fewer.
void MeshAssignments::AddEvenDivisions(Interval devices, std::set<MeshAssignment>& found) const {
  const bool is_uniform = mesh_.cluster().device_of_host.empty();
  if (is_uniform && devices.size() < mesh_.size()) return;
  std::set<int64_t> sizes;
  for (int64_t replicas = 1; replicas <= std::min(request_.batch, devices.size()); ++replicas) {
    if (!IsUsefulForRows(replicas, request_.batch)) continue;
    for (const int width : DivisorsOf(per_host_)) {
      for (int64_t size = replicas * width; size <= devices.size(); size *= 2) sizes.insert(size);
    }
  }
  // Once each replica has one row, any further hosts can split its sequence.
  for (int64_t size = 1; size <= std::min<int64_t>(devices.size(), kMostOddHosts * per_host_);
       ++size) {
    if (size <= kFewDevices || (size % per_host_ == 0 && size % request_.batch == 0))
      sizes.insert(size);
  }
  for (const int64_t size : sizes) {
    // Meshes that straddle hosts would share their links.
    const bool is_aligned = size % per_host_ == 0 || per_host_ % size == 0;
    const int64_t end =
        is_aligned ? devices.end
                   : std::min(devices.end, devices.begin + std::max<int64_t>(size, per_host_));
    Division division;
    for (int64_t begin = devices.begin;
         begin + size <= end && std::ssize(division) < std::min(kMostChosenMeshes, places_);
         begin += size) {
      division.push_back({begin, begin + size});
      found.insert(is_uniform ? MeshAssignment{{division[0], static_cast<int>(division.size())}}
                              : RunsOf(division, mesh_));
    }
  }
}

// Data, context and tensor axes. The first is there even if it has one device.
void MeshAssignments::AddTypedGrids(int devices, bool takes_all, std::vector<Grid>& grids) const {
  using enum AxisKind;
  const bool tries_all = devices <= kFewDevices;
  const auto is_round = [&](int size) {
    return tries_all ||
           std::has_single_bit(static_cast<unsigned>(size / std::gcd(size, per_host_)));
  };
  for (const int replicas : DivisorsOf(devices)) {
    if (replicas > request_.batch || !(takes_all || IsUsefulForRows(replicas, request_.batch)))
      continue;
    for (const int tensor : DivisorsOf(devices / replicas)) {
      const int context = devices / replicas / tensor;
      if (tensor > kWidestTensor || !is_round(tensor) || (context > 1 && context > most_context_) ||
          !(is_round(context) || replicas == request_.batch)) {
        continue;
      }
      grids.push_back({{replicas, context, tensor}, {kData, kContext, kTensor}});
      AddExpertGrids(Grid(grids.back()), grids);
      // Only the inner axis can take the heads that the outer one leaves.
      if (context > 1 && tensor > 1 && context * tensor <= per_host_)
        grids.push_back({{replicas, tensor, context}, {kData, kTensor, kContext}});
      if (context == 1 && tensor > 1 && replicas > 1 &&
          tensor <= std::max(per_host_, kWidestAcrossHosts))
        grids.push_back({{replicas, tensor}, {kData, kAny}});
    }
  }
}

// Some of the replicas share out the experts, evenly unless the mesh is small.
void MeshAssignments::AddExpertGrids(const Grid& dense, std::vector<Grid>& grids) const {
  for (const int size : DivisorsOf(dense.shape[0])) {
    if (size == 1 || size > experts_ || (experts_ % size != 0 && mesh_.size() > kFewDevices))
      continue;
    Grid& grid = grids.emplace_back(dense);
    grid.shape[0] /= size;
    grid.shape.insert(grid.shape.begin() + 1, size);
    grid.kinds.insert(grid.kinds.begin() + 1, AxisKind::kExpert);
  }
}

// For shardings that are given, or else any: one axis, or rows and columns.
std::vector<Grid> MeshAssignments::NamedGrids(int devices) const {
  const Parallelism& given = request_.given;
  if (!given.axes.empty()) {
    Grid grid;
    for (const auto& [sharding, size] : given.axes) grid.Add(KindOf(sharding), size);
    return {grid};
  }
  const std::vector<AxisKind> kinds = RowAndColumnKinds(given);
  const bool is_line =
      !TellsAxesApart(given) && (AlwaysSplitsBatch(kinds[0]) || kinds[0] == AxisKind::kContext);
  std::vector<Grid> grids;
  for (const int columns : is_line ? std::vector{1} : DivisorsOf(devices)) {
    if (columns == 1 || (columns == devices ? TellsAxesApart(given)
                                            : columns <= std::max(per_host_, kWidestAcrossHosts))) {
      grids.push_back({{devices / columns, columns}, kinds});
    }
  }
  // A sharding that was given for the columns must have some to work on.
  if (given.column_sharding && grids.size() > 1) grids.erase(grids.begin());
  if (given.column_sharding && given.sharding && grids.size() > 1) grids.pop_back();
  return grids;
}

std::vector<Grid> MeshAssignments::GridsFor(int devices, bool takes_all) const {
  if (request_.names_axes()) return NamedGrids(devices);
  std::vector<Grid> grids;
  AddTypedGrids(devices, takes_all, grids);
  if (devices == 1 || (devices > kWidestTensor && !grids.empty())) return grids;
  // Axes that may each split anything cost most to search, and gain only where rows are scarce.
  const bool tries_two =
      (devices <= kFewDevices && mesh_.size() <= 2 * kFewDevices) || request_.batch < devices;
  for (Grid& grid : NamedGrids(devices)) {
    const bool is_line = grid.shape[1] == 1;
    if (grids.empty() || (is_line ? devices <= per_host_ || tries_two : tries_two))
      grids.push_back(std::move(grid));
  }
  return grids;
}

std::vector<MeshAssignment> MeshAssignments::WithGivenShapes() const {
  const Parallelism& given = request_.given;
  std::vector<std::vector<AxisKind>> choices = {RowAndColumnKinds(given)};
  if (!request_.names_axes() && most_context_ > 0)
    choices.push_back({AxisKind::kContext, AxisKind::kAny});
  std::vector<MeshAssignment> all;
  for (const std::vector<AxisKind>& kinds : choices) {
    MeshAssignment& assignment = all.emplace_back();
    int64_t next = 0;
    for (const auto& [rows, columns] : given.meshes) {
      const Grid grid =
          given.axes.empty() ? Grid{{rows, columns}, kinds} : NamedGrids(rows * columns)[0];
      assignment.push_back({{next, next + grid.devices()}, 1, grid});
      next += grid.devices();
    }
  }
  return all;
}

// The meshes of a division all get the same axes, as far as their sizes allow.
std::vector<MeshAssignment> MeshAssignments::AllOf(const MeshAssignment& division) const {
  if (!request_.given.meshes.empty()) return WithGivenShapes();
  const auto size_of = [](const MeshRun& run) { return static_cast<int>(run.first.size()); };
  const MeshRun& last = division.back();
  const bool takes_all = last.first.begin + last.count * last.first.size() == mesh_.size();
  std::vector<MeshAssignment> all;
  for (const Grid& grid : GridsFor(size_of(std::ranges::max(division, {}, size_of)), takes_all)) {
    for (MeshRun& run : all.emplace_back(division)) {
      run.grid = Resized(grid, size_of(run));
      if (!TellsAxesApart(request_.given)) run.grid = WithoutNarrowAxes(run.grid);
    }
  }
  return all;
}

std::vector<MeshAssignment> MeshAssignments::Of(const MeshAssignment& division) const {
  std::vector<MeshAssignment> all = AllOf(division);
  std::erase_if(all,
                [&](const MeshAssignment& one) { return WidestBatchSplit(one) > request_.batch; });
  return all;
}

std::vector<Scheduling> MeshAssignments::SchedulingsOf(int meshes) const {
  std::vector schedules = {Schedule::k1F1B};
  if (meshes > 1)
    schedules.insert(schedules.end(), {Schedule::kZeroBubbleH1, Schedule::kInterleaved,
                                       Schedule::kZeroBubbleV, Schedule::kGPipe});
  if (request_.joins()) {
    schedules = {Schedule::kGPipe};
    if (meshes > 1) schedules.push_back(Schedule::kInterleaved);
  }
  if (meshes == 1 && request_.stages > 1) schedules = {Schedule::kInterleaved};
  if (request_.given.schedule) schedules = {*request_.given.schedule};
  std::vector<Scheduling> schedulings;
  for (Schedule schedule : schedules) {
    std::vector<int> rounds = {SharesMeshes(schedule) ? 2 : 1};
    if (schedule == Schedule::kInterleaved && meshes > 1 && !request_.stages)
      rounds = {2, 3, 4, 6, 8};
    for (const int each : rounds) {
      const int stages = request_.stages.value_or(each * meshes);
      const bool is_allowed =
          SharesMeshes(schedule) == (stages > meshes) && stages <= places_ &&
          int64_t{stages} * request_.given.microbatches.value_or(1) <= kMaxPasses;
      if (is_allowed) schedulings.push_back({schedule, stages});
    }
  }
  return schedulings;
}

}  // namespace pipeshard
