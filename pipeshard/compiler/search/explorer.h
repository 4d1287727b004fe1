// The search across stages. It takes layouts in the order of their quick estimates, completes those
// that could still win, and then refines the best ones.
#pragma once

#include <deque>
#include <optional>
#include <queue>
#include <vector>

#include "pipeshard/compiler/search/screening.h"

namespace pipeshard {

class Explorer {
 public:
  // All arguments must outlive it.
  Explorer(const VirtualMesh& mesh, const Request& request, const MeshAssignments& assignments,
           ShardingSearch& search, Estimator& estimator);

  // Best first. It takes every plan to need `memory_scale` times its estimated memory.
  std::vector<Estimate> Explore(double memory_scale);
  // Further ones, for when the last ones have turned out to take that long.
  std::vector<Estimate> Resume(double seconds);

 private:
  // Sketches that tend to err alike.
  using Family = std::tuple<const MeshAssignment*, Schedule, int>;

  // A part of the search that is still to do, and the least that it is expected to take.
  struct Lead {
    enum class Kind { kSketch, kAssignment, kDivision };

    Family family() const {
      return {division, sketch.scheduling.schedule, sketch.scheduling.stages};
    }
    auto key() const { return std::tuple(rank, kind, order); }
    bool operator>(const Lead& other) const { return key() > other.key(); }

    std::pair<double, double> rank;  // As a sketch's.
    Kind kind = Kind::kDivision;
    const MeshAssignment* division = nullptr;
    const MeshAssignment* assignment = nullptr;
    Sketch sketch = {};
    int64_t order = 0;
  };

  void Push(Lead lead);
  void Follow(const Lead& lead);
  void CompleteSketch(const Lead& lead);
  bool Postpone(Lead lead);
  void FollowLeads();
  std::optional<Estimate> Complete(const Candidate& candidate);
  // Returns whether the candidate took the place of `best`.
  bool Try(const Candidate& candidate, Estimate& best);
  std::vector<int> MicrobatchChoices(const Estimate& estimate) const;
  void ScanMicrobatches(Estimate& best);
  std::vector<Candidate> Variants(const Estimate& estimate) const;
  std::vector<Candidate> Neighbours(const Candidate& candidate, MeshId mesh) const;
  void Refine(Estimate best);
  void RefineBest();

  const Request& request_;
  const MeshAssignments& assignments_;
  Estimator& estimator_;
  Screener screener_;
  const int most_effort_;

  // For one call of Explore.
  double memory_scale_ = 1;
  std::priority_queue<Lead, std::vector<Lead>, std::greater<>> leads_;
  int64_t pushed_ = 0;
  int effort_ = 0;
  std::map<Family, double> errors_;  // The least ratio of an estimate to its sketch.
  std::deque<MeshAssignment> kept_;
  std::vector<Estimate> estimates_;
  double fastest_ = INFINITY;  // Of those that fit.
  bool is_simulated_ = false;  // Whether that is a plan's time, and no estimate.
};

}  // namespace pipeshard
