// What the partitioning of every mesh needs to know of the whole step.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "pipeshard/compiler/partition/mesh_step.h"
#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

struct StepIndex {
  StepIndex(const Module& step, const Chain& links, const Pipeline& choices);

  bool IsAnchored(int value) const {
    return chain.link_of[module.value(value).node] != Chain::kUnanchored;
  }
  // For an anchored value.
  const RowTaskId& PassOf(int value) const { return pass_of[module.value(value).node]; }
  MeshId MeshOf(int value) const { return pipeline.shape.MeshOf(PassOf(value).stage); }

  bool trains() const { return !norm_term.empty(); }
  // For one of the pipeline's accumulations: whether forward passes make it, and not backward ones.
  bool IsForwardSum(int sum) const;

  const Module& module;
  const Chain& chain;
  const Pipeline& pipeline;

  Rounds rounds;
  std::vector<bool> from_weights;
  ByNode<RowTaskId> pass_of;
  // The passes in an order in which one microbatch can take them, each with its anchored nodes.
  std::vector<std::pair<RowTaskId, std::vector<NodeId>>> passes;
  // By value: whether the forward pass drops it, because its layer is recomputed.
  std::vector<bool> is_dropped;
  std::set<int> leaving;                 // Values that another mesh reads.
  std::map<int, int> round_of_sum;       // By accumulation.
  std::multimap<int, int> sums_of_term;  // For the pipeline's accumulations.
  std::map<int, int> amax_of_term;  // The accumulations that are maxima, and in neither of those.
  std::map<int, int> norm_term;     // By the value of a weight.
  std::multimap<int, int> tensor_norms;  // The optimizer's other sums of squares, by the same.
  std::map<int, int> orthogonalized;     // Muon's updates, by the same.

 private:
  void FindRounds();
  void FindWorkOfOptimizers();
  void FindPasses();
  void FindLastingValues();
};

}  // namespace pipeshard
