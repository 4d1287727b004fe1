// Finds the cheapest option for every link of a chain, for one kind of mesh. The cost is a sum over
// links, and over the values that pass between two of them. A stage takes its run of the result.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "pipeshard/compiler/sharding/elimination.h"
#include "pipeshard/compiler/sharding/sharded_chain.h"

namespace pipeshard {

class ShardingSearch {
 public:
  // All arguments must outlive it.
  ShardingSearch(const Module& module, const Chain& chain, const OptionFinder& finder,
                 const StepFacts& step);
  ~ShardingSearch();

  // Null if no sharding obeys what was given. The result lives as long as the search.
  const ShardedChain* Solve(const MeshSetting& setting);
  const Option& OptionOf(const ShardedChain& solution, int link) const;

  // Whether every result so far is the best that there is.
  bool exact() const;
  // What one such device would take for the whole step's matrix products alone.
  double ProductSeconds(const DeviceSpec& device) const;

  // Of a step, as plan.proto counts them.
  double ModelFlops() const;

  const Module& module() const { return module_; }
  int link_count() const { return chain_.size(); }
  const OptionFinder& finder() const { return finder_; }
  Pricer PricerFor(const MeshSetting& setting) const { return {module_, step_, setting}; }
  const std::vector<TiedWeight>& tied_weights() const { return tied_weights_; }
  // What the solution counts for that use.
  double StateBytesOf(const TiedWeight::Use& use, const ShardedChain& solution) const;

  // For tests: the sum that Solve minimizes, and the number of options of each link.
  std::function<double(const std::vector<int>&)> CostFunction(const MeshSetting& setting);
  std::vector<int> OptionCounts(const MeshSetting& setting);

 private:
  class Problem;
  const Problem& ProblemFor(const MeshSetting& setting);

  const Module& module_;
  const Chain& chain_;
  const OptionFinder& finder_;
  const StepFacts& step_;
  std::vector<LinkFacts> facts_;
  std::vector<TiedWeight> tied_weights_;
  mutable std::map<DeviceSpec, double> product_seconds_;
  std::vector<int> kind_of_;  // By link. Those of one kind have the same options and prices.
  std::vector<int> first_of_kind_;
  // By the axes' kinds, and those that have several devices.
  std::map<std::pair<std::vector<AxisKind>, MeshAxes>, std::unique_ptr<Problem>> problems_;
  std::map<MeshSetting, std::optional<ShardedChain>> solutions_;
};

}  // namespace pipeshard
