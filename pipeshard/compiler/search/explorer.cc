#include "pipeshard/compiler/search/explorer.h"

#include <algorithm>
#include <bit>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/search/device_groups.h"

namespace pipeshard {
namespace {

constexpr int kMostChosenMicrobatches = 4096;
// A scan ends after this many estimates in a row that were no better.
constexpr int kPatience = 2;
// An assignment that is this much slower than the best so far gets no further look.
constexpr double kHopeless = 1.5;
constexpr size_t kRefinedMeshAssignments = 4;
// In a longer pipeline, only this many meshes at each end are refined.
constexpr size_t kRefinedEnds = 4;
constexpr std::array kMemoryPrices = {0.05, 0.5, 20.0};

Candidate With(Candidate candidate, StateSharding state, double memory_price) {
  for (Candidate::Mesh& mesh : candidate.meshes) {
    mesh.state = state;
    mesh.memory_price = memory_price;
  }
  return candidate;
}

int64_t MostRows(const Candidate& candidate) {
  int64_t rows = 1;
  for (const Candidate::Mesh& mesh : candidate.meshes)
    rows = std::max(rows, mesh.devices.size() / mesh.columns);
  return rows;
}

bool IsShortOfMemory(const Estimate& estimate) {
  constexpr double kNearlyFull = 0.6;
  return estimate.fullness > kNearlyFull;
}

}  // namespace

Explorer::Explorer(const VirtualMesh& mesh, const Request& request, const ShardingSearch& search,
                   Estimator& estimator)
    : mesh_(mesh), request_(request), search_(search), estimator_(estimator) {}

// No plan beats its products at the full rate of all its devices.
bool Explorer::CouldWin(const Candidate& candidate) const {
  double rate = 0;
  for (const Candidate::Mesh& mesh : candidate.meshes) {
    rate += static_cast<double>(mesh.devices.size()) /
            search_.ProductSeconds(WeakestDevice(PartOf(mesh_, mesh.devices)));
  }
  return 1 / rate < kHopeless * fastest_;
}

bool Explorer::Try(const Candidate& candidate, Best& best) {
  Best estimate = estimator_.Complete(candidate);
  if (!estimate || (best && estimate->rank() >= best->rank())) return false;
  if (estimate->fits()) fastest_ = std::min(fastest_, estimate->pipeline.estimated_seconds);
  best = std::move(estimate);
  return true;
}

// In rising order. Where they can, microbatches are equal and suit the rows of the meshes.
std::vector<int> Explorer::MicrobatchChoices(const Candidate& candidate) const {
  if (request_.given.microbatches) return {*request_.given.microbatches};
  const int64_t batch = request_.batch;
  const int64_t rows = MostRows(candidate);
  const int64_t most = std::min<int64_t>(
      {request_.most_microbatches(), kMostChosenMicrobatches, kMaxPasses / candidate.stages});
  std::vector<int> counts;
  for (int64_t share = 1; share <= batch; share = std::max(share + 1, share * 3 / 2)) {
    // The nearest share from here up that makes equal microbatches, if one is near.
    int64_t even = share;
    while (even < 2 * share && batch % (even * rows) != 0) ++even;
    counts.push_back(
        static_cast<int>(std::min(CeilDiv(batch, (even < 2 * share ? even : share) * rows), most)));
  }
  for (int64_t size = rows / 2; size > 0; size /= 2)
    counts.push_back(static_cast<int>(std::min(CeilDiv(batch, size), most)));
  std::ranges::sort(counts);
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

// Goes both ways from the candidate's own count, which has been tried.
bool Explorer::ScanMicrobatches(Candidate candidate, Best& best) {
  const std::vector<int> counts = MicrobatchChoices(candidate);
  const auto start = std::ranges::lower_bound(counts, candidate.microbatches) - counts.begin();
  bool has_improved = false;
  for (int direction : {-1, 1}) {
    int misses = 0;
    for (auto i = start + direction; i >= 0 && i < std::ssize(counts) && misses < kPatience;
         i += direction) {
      candidate.microbatches = counts[i];
      misses = Try(candidate, best) ? 0 : misses + 1;
      has_improved |= misses == 0;
    }
  }
  return has_improved;
}

Explorer::Best Explorer::Screen(Candidate candidate) {
  const std::vector<int> counts = MicrobatchChoices(candidate);
  const auto one_row_each = std::ranges::lower_bound(counts, request_.batch / MostRows(candidate));
  candidate.microbatches = one_row_each == counts.end() ? counts.back() : *one_row_each;
  Best best;
  Try(With(candidate, request_.states[0], 0), best);
  if (!best) return best;
  const auto try_state = [&](StateSharding state, double memory_price) {
    return std::ranges::count(request_.states, state) > 0 &&
           Try(With(best->candidate, state, memory_price), best);
  };
  try_state(StateSharding::kZero1, 0);
  ScanMicrobatches(best->candidate, best);
  if (best->fits() && best->pipeline.estimated_seconds > kHopeless * fastest_) return best;
  bool has_changed = try_state(StateSharding::kNone, 0) || try_state(StateSharding::kZero1, 0);
  if (IsShortOfMemory(*best)) {
    has_changed |= try_state(StateSharding::kZero3, 0);
    for (double memory_price : kMemoryPrices) {
      if (memory_price > kMemoryPrices[0] && best->fits() && !best->saves_memory) break;
      has_changed |= try_state(
          request_.states.size() == 1 ? request_.states[0] : StateSharding::kZero1, memory_price);
      if (!best->fits()) has_changed |= try_state(StateSharding::kZero3, memory_price);
    }
  }
  if (has_changed) ScanMicrobatches(best->candidate, best);
  return best;
}

// The candidates in which one mesh has another setting, or has joined the next.
std::vector<Candidate> Explorer::Neighbours(const Candidate& candidate, MeshId index) const {
  std::vector<Candidate> neighbours;
  const Candidate::Mesh& mesh = candidate.meshes[index];
  const auto vary = [&]() -> Candidate::Mesh& {
    return neighbours.emplace_back(candidate).meshes[index];
  };
  for (StateSharding state : request_.states) {
    if (state != mesh.state) vary().state = state;
  }
  vary().memory_price = mesh.memory_price > 0 ? 0 : kMemoryPrices[0];
  if (!request_.given.meshes.empty() || request_.given.column_sharding) return neighbours;
  for (int columns : ColumnChoices(request_, PartOf(mesh_, mesh.devices))) {
    if (columns != mesh.columns) vary().columns = columns;
  }
  const MeshId next(index.value() + 1);
  if (request_.uses_every_device() || next.value() == std::ssize(candidate.meshes) ||
      candidate.meshes.size() <= 2)
    return neighbours;
  if (const Interval both = {mesh.devices.begin, candidate.meshes[next].devices.end};
      both.size() % mesh.columns == 0) {
    vary().devices = both;
    Candidate& joined = neighbours.back();
    joined.stages -= joined.stages / static_cast<int>(joined.meshes.size());
    joined.meshes.erase(joined.meshes.begin() + next.value());
  }
  return neighbours;
}

void Explorer::Refine(Best& best) {
  for (size_t mesh = 0; mesh < best->candidate.meshes.size(); ++mesh) {
    if (mesh >= kRefinedEnds && mesh + kRefinedEnds < best->candidate.meshes.size()) continue;
    for (const Candidate& neighbour : Neighbours(best->candidate, MeshId(static_cast<int>(mesh))))
      Try(neighbour, best);
  }
  ScanMicrobatches(best->candidate, best);
}

// Estimates are too coarse to settle these choices, which the simulator may decide otherwise.
void Explorer::AddVariants(const Candidate& candidate, std::vector<Estimate>& estimates) {
  std::vector<Candidate> variants;
  for (StateSharding state : request_.states)
    variants.push_back(With(candidate, state, candidate.meshes.front().memory_price));
  const std::vector<int> counts = MicrobatchChoices(candidate);
  const auto own = std::ranges::lower_bound(counts, candidate.microbatches) - counts.begin();
  for (const auto other : {own - 1, own + 1}) {
    if (other >= 0 && other < std::ssize(counts))
      variants.emplace_back(candidate).microbatches = counts[other];
  }
  for (const Candidate& variant : variants) {
    if (Best estimate = estimator_.Complete(variant)) estimates.push_back(*std::move(estimate));
  }
}

std::vector<Estimate> Explorer::Explore(const std::vector<MeshAssignment>& assignments,
                                        double memory_scale) {
  fastest_ = INFINITY;
  std::vector<Estimate> estimates;
  for (const MeshAssignment& assignment : assignments) {
    Candidate candidate = {assignment.meshes};
    for (Candidate::Mesh& mesh : candidate.meshes) mesh.memory_scale = memory_scale;
    if (!CouldWin(candidate)) continue;
    for (const auto& [schedule, stages] : assignment.schedulings) {
      candidate.schedule = schedule;
      candidate.stages = stages;
      Best best = Screen(candidate);
      if (!best) break;
      estimates.push_back(*std::move(best));
      // Another schedule saves idle time, and no memory.
      if (estimates.back().fullness > kHopeless) break;
    }
  }
  std::ranges::stable_sort(estimates, {}, &Estimate::rank);
  for (size_t i = 0; i < std::min(estimates.size(), kRefinedMeshAssignments); ++i) {
    Best best = std::move(estimates[i]);
    Refine(best);
    estimates[i] = *best;
    AddVariants(best->candidate, estimates);
  }
  std::ranges::stable_sort(estimates, {}, &Estimate::rank);
  return estimates;
}

}  // namespace pipeshard
