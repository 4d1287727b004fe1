#include "pipeshard/compiler/search/explorer.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

// A lead is followed unless it is this much slower than the best estimate. The simulator has the
// last word, and may differ by a few percent.
constexpr double kWorthALook = 1.04;
// An estimate gets other counts of microbatches, and then all variants, within these factors.
constexpr double kWorthAScan = 1.5;
constexpr double kWorthRefining = 1.12;
// How many candidates are completed, counted in their stages, and with this many more for each. A
// larger cluster is worth more.
constexpr int kMostStages = 12'000;
constexpr int kStagesOfASketch = 16;
// A scan ends after this many estimates in a row that were no better.
constexpr int kPatience = 2;
constexpr size_t kRefinedEstimates = 3;
// In a longer pipeline, only this many meshes at each end are refined.
constexpr size_t kRefinedEnds = 2;
// A mesh of more devices keeps the axes of the others.
constexpr int kLargestOddMesh = 8;

template <typename Change>
Candidate WithEachMesh(Candidate candidate, const Change& change) {
  std::ranges::for_each(candidate.meshes, change);
  return candidate;
}

}  // namespace

Explorer::Explorer(const VirtualMesh& mesh, const Request& request,
                   const MeshAssignments& assignments, ShardingSearch& search, Estimator& estimator)
    : request_(request),
      assignments_(assignments),
      estimator_(estimator),
      screener_(mesh, request, assignments, search),
      most_effort_(kMostStages + mesh.size() / 4) {}

void Explorer::Push(Lead lead) {
  lead.order = pushed_++;
  leads_.push(lead);
}

void Explorer::Follow(const Lead& lead) {
  if (lead.kind == Lead::Kind::kDivision) {
    for (MeshAssignment& assignment : assignments_.Of(*lead.division)) {
      const double bound = screener_.PassBound(assignment);
      if (std::isinf(bound)) continue;
      Push({{1, bound},
            Lead::Kind::kAssignment,
            lead.division,
            &kept_.emplace_back(std::move(assignment))});
    }
  } else if (lead.kind == Lead::Kind::kAssignment) {
    std::vector<Sketch> sketches = screener_.SketchesOf(*lead.assignment, memory_scale_);
    std::ranges::stable_sort(sketches, {}, &Sketch::rank);
    for (const Sketch& sketch : sketches) {
      Push({sketch.rank(), Lead::Kind::kSketch, lead.division, lead.assignment, sketch});
      if (sketch.fullness > 1) break;
    }
  } else {
    CompleteSketch(lead);
  }
}

void Explorer::CompleteSketch(const Lead& lead) {
  std::optional<Estimate> estimate =
      Complete(WithEachMesh(lead.sketch.On(*lead.assignment),
                            [&](Candidate::Mesh& mesh) { mesh.memory_scale = memory_scale_; }));
  if (!estimate) return;
  const auto seconds = [&] { return estimate->pipeline.estimated_seconds; };
  // Where a sketch was wrong, its count of microbatches may be too.
  if (seconds() > kWorthALook * lead.sketch.seconds && seconds() < kWorthAScan * fastest_)
    ScanMicrobatches(*estimate);
  const double error = estimate->fits() ? seconds() / lead.sketch.seconds : kWorthAScan;
  double& least = errors_.try_emplace(lead.family(), error).first->second;
  least = std::min(least, error);
  if (estimate->fits() && !is_simulated_) fastest_ = std::min(fastest_, seconds());
  estimates_.push_back(*std::move(estimate));
}

// A sketch waits while others like it have all turned out too hopeful.
bool Explorer::Postpone(Lead lead) {
  constexpr double kTrust = 0.7;
  const auto known = errors_.find(lead.family());
  if (known == errors_.end()) return false;
  const double expected = lead.sketch.seconds * std::pow(known->second, kTrust);
  if (expected <= std::exchange(lead.rank.second, expected)) return false;
  Push(lead);
  return true;
}

// Where the fastest sketches turn out not to fit, the rest of the effort goes to ever leaner ones.
void Explorer::FollowLeads() {
  effort_ = 0;
  while (!leads_.empty() && effort_ < most_effort_) {
    const Lead lead = leads_.top();
    const bool has_fit = std::isfinite(fastest_);
    if (has_fit && lead.rank > std::pair(1.0, kWorthALook * fastest_)) return;
    leads_.pop();
    if (lead.kind == Lead::Kind::kSketch) {
      const double allowed = 1 - static_cast<double>(effort_) / most_effort_;
      if (!has_fit && lead.sketch.fullness > allowed && lead.sketch.fullness <= 1) continue;
      if (Postpone(lead)) continue;
    }
    Follow(lead);
  }
}

std::optional<Estimate> Explorer::Complete(const Candidate& candidate) {
  effort_ += kStagesOfASketch + candidate.stages;
  return estimator_.Complete(candidate);
}

bool Explorer::Try(const Candidate& candidate, Estimate& best) {
  std::optional<Estimate> estimate = Complete(candidate);
  if (!estimate || estimate->rank() >= best.rank()) return false;
  best = *std::move(estimate);
  return true;
}

// In rising order. Where they can, microbatches are equal and suit the devices that split them.
std::vector<int> Explorer::MicrobatchChoices(const Estimate& estimate) const {
  if (request_.given.microbatches) return {*request_.given.microbatches};
  const int64_t batch = request_.batch;
  int64_t devices = 1;
  for (const MeshChoice& mesh : estimate.pipeline.meshes)
    devices = std::max<int64_t>(devices, mesh.sharding->row_devices);
  const int64_t most = std::min<int64_t>({request_.most_microbatches(), kMostChosenMicrobatches,
                                          kMaxPasses / estimate.candidate.stages});
  std::set<int> counts = {estimate.candidate.microbatches};
  const auto add = [&](int64_t rows) {
    counts.insert(static_cast<int>(std::min(CeilDiv(batch, rows), most)));
  };
  for (int64_t share = 1; share <= batch; share = std::max(share + 1, share * 3 / 2)) {
    // The nearest share from here up that makes equal microbatches, if one is near.
    int64_t even = share;
    while (even < 2 * share && batch % (even * devices) != 0) ++even;
    add(share * devices);
    if (even < 2 * share) add(even * devices);
  }
  for (int64_t rows = devices / 2; rows > 0; rows /= 2) add(rows);
  return {counts.begin(), counts.end()};
}

// Goes both ways from the estimate's own count.
void Explorer::ScanMicrobatches(Estimate& best) {
  Candidate candidate = best.candidate;
  const std::vector<int> counts = MicrobatchChoices(best);
  const auto start = std::ranges::lower_bound(counts, candidate.microbatches) - counts.begin();
  for (int direction : {-1, 1}) {
    int misses = 0;
    for (auto i = start + direction; i >= 0 && i < std::ssize(counts) && misses < kPatience;
         i += direction) {
      candidate.microbatches = counts[i];
      misses = Try(candidate, best) ? 0 : misses + 1;
    }
  }
}

// The candidates in which all meshes have another setting, or the microbatches the next count.
std::vector<Candidate> Explorer::Variants(const Estimate& estimate) const {
  const Candidate& candidate = estimate.candidate;
  std::vector<Candidate> variants;
  const auto vary = [&](const auto& change) {
    variants.push_back(WithEachMesh(candidate, change));
  };
  for (const StateSharding state : request_.states)
    vary([&](Candidate::Mesh& mesh) { mesh.state = state; });
  for (const double price : kMemoryPrices) {
    if (price == 0 || estimate.saves_memory || !estimate.fits())
      vary([&](Candidate::Mesh& mesh) { mesh.memory_price = price; });
  }
  for (size_t freed = 1; freed <= 2 && assignments_.are_free(); ++freed) {
    vary([&](Candidate::Mesh& mesh) {
      std::vector<AxisKind>& kinds = mesh.grid.kinds;
      for (size_t axis = kinds.size() - std::min(freed, kinds.size()); axis < kinds.size();
           ++axis) {
        if (kinds[axis] != AxisKind::kContext && kinds[axis] != AxisKind::kExpert)
          kinds[axis] = AxisKind::kAny;
      }
    });
  }
  const std::vector<int> counts = MicrobatchChoices(estimate);
  const auto own = std::ranges::lower_bound(counts, candidate.microbatches) - counts.begin();
  for (const auto other : {own - 1, own + 1}) {
    if (other >= 0 && other < std::ssize(counts))
      variants.emplace_back(candidate).microbatches = counts[other];
  }
  std::erase(variants, candidate);
  return variants;
}

// The candidates in which one mesh has another setting, or has joined the next.
std::vector<Candidate> Explorer::Neighbours(const Candidate& candidate, MeshId index) const {
  std::vector<Candidate> neighbours;
  const Candidate::Mesh& mesh = candidate.meshes[index];
  const auto vary = [&]() -> Candidate::Mesh& {
    return neighbours.emplace_back(candidate).meshes[index];
  };
  for (StateSharding state : request_.states) {
    if (state != mesh.state && mesh.devices.size() > 1) vary().state = state;
  }
  if (!assignments_.are_free() || mesh.devices.size() > kLargestOddMesh) return neighbours;
  for (const MeshAssignment& other : assignments_.Of({{mesh.devices}})) {
    const Grid& grid = other[0].grid;
    if (grid != mesh.grid && grid.shape.size() == 1) vary().grid = grid;
  }
  const MeshId next(index.value() + 1);
  if (request_.uses_every_device() || next.value() == std::ssize(candidate.meshes) ||
      candidate.meshes.size() <= 2) {
    return neighbours;
  }
  const Interval both = {mesh.devices.begin, candidate.meshes[next].devices.end};
  vary() = {both,
            {{static_cast<int>(both.size())}, {AxisKind::kAny}},
            mesh.state,
            mesh.memory_price,
            mesh.memory_scale};
  Candidate& joined = neighbours.back();
  joined.stages -= joined.stages / static_cast<int>(joined.meshes.size());
  joined.meshes.erase(joined.meshes.begin() + next.value());
  return neighbours;
}

// Estimates are too coarse to settle the variants, which the simulator may rank otherwise.
void Explorer::Refine(Estimate best) {
  ScanMicrobatches(best);
  for (const Candidate& variant : Variants(best)) {
    std::optional<Estimate> estimate = Complete(variant);
    if (!estimate) continue;
    if (estimate->rank() < best.rank()) std::swap(*estimate, best);
    estimates_.push_back(*std::move(estimate));
  }
  estimates_.push_back(best);
  const size_t meshes = best.candidate.meshes.size();
  for (size_t mesh = 0; meshes > 1 && mesh < best.candidate.meshes.size(); ++mesh) {
    if (mesh >= kRefinedEnds && mesh + kRefinedEnds < best.candidate.meshes.size()) continue;
    for (const Candidate& neighbour : Neighbours(best.candidate, MeshId(static_cast<int>(mesh))))
      Try(neighbour, best);
  }
  ScanMicrobatches(best);
  estimates_.push_back(std::move(best));
}

// The best few, and further ones that are close while there is effort left. Of those that differ
// only as variants do, one is enough.
void Explorer::RefineBest() {
  std::ranges::stable_sort(estimates_, {}, &Estimate::rank);
  effort_ = 0;
  std::set<Outline> refined;
  for (size_t i = 0, count = estimates_.size(); i < count; ++i) {
    const bool is_close = estimates_[i].pipeline.estimated_seconds < kWorthRefining * fastest_;
    if (refined.size() >= kRefinedEstimates && (!is_close || effort_ > kMostStages / 4)) return;
    if (refined.insert(OutlineOf(estimates_[i].candidate)).second) Refine(estimates_[i]);
  }
}

std::vector<Estimate> Explorer::Explore(double memory_scale) {
  memory_scale_ = memory_scale;
  leads_ = {};
  kept_.clear();
  errors_.clear();
  for (const MeshAssignment& division : assignments_.divisions())
    Push({{1, screener_.ProductBound(division)}, Lead::Kind::kDivision, &division});
  return Resume(INFINITY);
}

std::vector<Estimate> Explorer::Resume(double seconds) {
  fastest_ = seconds;
  is_simulated_ = std::isfinite(seconds);
  FollowLeads();
  RefineBest();
  std::ranges::stable_sort(estimates_, {}, &Estimate::rank);
  return std::exchange(estimates_, {});
}

}  // namespace pipeshard
