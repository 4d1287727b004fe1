// The search across stages. It screens every assignment with a few estimates each, and then refines
// the best ones mesh by mesh.
#pragma once

#include <vector>

#include "pipeshard/compiler/search/mesh_assignments.h"

namespace pipeshard {

class Explorer {
 public:
  // All arguments must outlive it.
  Explorer(const VirtualMesh& mesh, const Request& request, const ShardingSearch& search,
           Estimator& estimator);

  // The best of each assignment and schedule, and close variants of the very best, best first. It
  // takes every plan to need `memory_scale` times its estimated memory.
  std::vector<Estimate> Explore(const std::vector<MeshAssignment>& assignments,
                                double memory_scale);

 private:
  using Best = std::optional<Estimate>;

  bool CouldWin(const Candidate& candidate) const;
  // Returns whether the candidate took the place of `best`.
  bool Try(const Candidate& candidate, Best& best);
  std::vector<int> MicrobatchChoices(const Candidate& candidate) const;
  bool ScanMicrobatches(Candidate candidate, Best& best);
  Best Screen(Candidate candidate);
  std::vector<Candidate> Neighbours(const Candidate& candidate, MeshId mesh) const;
  void Refine(Best& best);
  void AddVariants(const Candidate& candidate, std::vector<Estimate>& estimates);

  const VirtualMesh& mesh_;
  const Request& request_;
  const ShardingSearch& search_;
  Estimator& estimator_;
  double fastest_ = INFINITY;  // Of the estimates that fit.
};

}  // namespace pipeshard
