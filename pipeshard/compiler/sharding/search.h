// Finds the cheapest option for every link of a chain, for one kind of mesh. The cost is a sum over
// links, and over the values that pass between two of them. A stage takes its run of the result.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "pipeshard/compiler/sharding/elimination.h"
#include "pipeshard/compiler/sharding/prices.h"

namespace pipeshard {

struct ShardedChain {
  // For one place of the chain.
  struct Totals {
    Price before;                // Of all links before it.
    double crossing_bytes = 0;   // What a device has of the values that cross it,
    double crossing_volume = 0;  // and their size, for one microbatch.
    double layer_input_bytes =
        0;  // What a device has of the inputs of all layers that begin before it.
  };

  MeshSetting setting;
  std::vector<int> options;  // By link.
  std::vector<Totals> places;
};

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

  const std::vector<TiedWeight>& tied_weights() const { return tied_weights_; }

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
  std::map<int, std::unique_ptr<Problem>> problems_;  // By the axes that have several devices.
  std::map<MeshSetting, std::optional<ShardedChain>> solutions_;
};

}  // namespace pipeshard
