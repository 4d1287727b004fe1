// What options and changes of layout cost on one kind of mesh, by the model of plan/cost/. What is
// fused, cached or overlapped is not known before lowering, and is estimated here.
#pragma once

#include <array>
#include <compare>

#include "pipeshard/compiler/sharding/link_facts.h"
#include "pipeshard/compiler/sharding/options.h"

namespace pipeshard {

// How the devices that have the same tile of a weight share what belongs to it.
enum class StateSharding { kNone, kZero1, kZero3 };

// The CollectiveTraffic::link of the groups along some axes.
struct GroupLinks {
  Link gathering;
  Link all_to_all;
  auto operator<=>(const GroupLinks&) const = default;
};

// All that a sharding depends on.
struct MeshSetting {
  const AxisSizes& shape() const { return grid.shape; }
  MeshAxes axes() const { return WideAxes(grid.shape); }

  Grid grid;
  int64_t microbatch_rows = 1;
  StateSharding state = StateSharding::kNone;
  // The share of the ideal time that it is worth to save the ideal amount of memory.
  double memory_price = 0;
  DeviceSpec device;
  std::vector<GroupLinks> links;  // By MeshAxes.
  bool has_both_ends = true;      // Of the chain, which may share a weight.

  auto operator<=>(const MeshSetting&) const = default;
};

// For one device. Times are for one microbatch, but for `once`.
struct Price {
  void Add(const Price& other, double times = 1);
  double seconds() const { return forward + backward + weight_gradient; }

  double forward = 0;
  double backward = 0;
  double weight_gradient = 0;
  double collectives = 0;      // Of those three.
  double product_seconds = 0;  // Of one op's forward pass, if it has products. Add leaves it alone.
  double once = 0;
  double overlapping = 0;  // Also once, but it can run beside the last backward pass.
  double prefetched = 0;   // And this beside the first forward pass.
  double state_bytes = 0;
  double saved_bytes = 0;
  double remade_bytes = 0;  // Of those, what an unsplit backward pass makes again instead.
  // What the weights' gradients read: of the saved values, and of the backward pass's own.
  double late_saved_bytes = 0;
  double late_gradient_bytes = 0;
};

// A path between layouts, without what does not matter to its cost.
struct PathStep {
  Resharding::Kind kind = Resharding::Kind::kAllReduce;
  MeshAxes axes = 0;
  MeshAxes split_axes = 0;  // Other axes that split the value meanwhile.

  auto operator<=>(const PathStep&) const = default;
};
std::vector<PathStep> CostlySteps(const std::vector<ReshardStep>& path);

// A weight as an option has it, on the fullest device.
struct WeightUse {
  double bytes = 0;         // In the type that is read,
  double master_bytes = 0;  // and in the one that is stored.
  MeshAxes split_axes = 0;
  MeshAxes partial_axes = 0;  // Of its gradient.
  bool is_matrix = false;
  bool trains = false;
  // Of the op's forward pass. Its neighbours, which hide the weight's travels, take about as long.
  double forward_seconds = 0;
  auto operator<=>(const WeightUse&) const = default;
};

struct StepFacts {
  int64_t batch = 1;
  int moments = 0;  // The optimizer's tensors for each weight.
};

class Pricer {
 public:
  Pricer(const Module& module, const StepFacts& step, const MeshSetting& setting)
      : module_(module), step_(step), setting_(setting) {}

  // Of the fullest device, for one microbatch.
  double Bytes(int value, const MeshLayout& layout) const;
  // The same for a tensor of a node, counting its operands and then its results.
  double TensorBytes(const Node& node, const Option& option, int tensor) const;
  // `bytes` is the size of the microbatch's whole value. If it goes to or comes from a routed op,
  // `slots` is how many each token has.
  double Seconds(const std::vector<PathStep>& path, double bytes, int64_t slots = 0) const;
  // Whether such a value takes that path faster as a counted all-to-all.
  bool ExchangesTokens(const std::vector<PathStep>& path, double bytes, int64_t slots) const {
    return Seconds(path, bytes, slots) < Seconds(path, bytes);
  }
  // Of one collective alone. `bytes` is what its group has together.
  double StepSeconds(Resharding::Kind kind, MeshAxes axes, double bytes) const;
  // False if some device would be left without a tile of something other than rows or tokens.
  bool Allows(const Option& option, const std::optional<FactorRule::Part>& batch) const;

  WeightUse UseOf(int value, const Option& option, int operand, bool trains) const;
  Price WeightPrice(const WeightUse& weight) const;
  // What it takes for a while to gather the weight, or to scatter its gradient.
  double CopiedBytes(const WeightUse& weight) const;
  std::vector<Price> PricesOf(const Node& node, const LinkFacts& facts,
                              const std::vector<Option>& options, const OptionFinder& finder,
                              const std::optional<FactorRule::Part>& batch) const;

 private:
  using PassWork = std::array<std::vector<KernelWork>, 3>;  // As LinkFacts::passes.

  Price PriceOf(const Node& node, const LinkFacts& facts, const PassWork& work,
                const Option& option, const OptionFinder& finder,
                const std::optional<FactorRule::Part>& batch) const;
  double MemorySeconds(double bytes) const { return SecondsOf({.bytes = bytes}, setting_.device); }
  double PassSeconds(Resharding::Kind kind, MeshAxes axes, double bytes) const;
  double ExchangeSeconds(MeshAxes axis, double bytes, int64_t slots) const;
  ProductShape TileOf(int value, const MeshLayout& layout) const;
  double WarmShare(double bytes) const;
  Price ProductPrice(const Node& node, const LinkFacts& facts, const Option& option,
                     const OptionFinder& finder, double share) const;
  Price RoutedPrice(const Node& node, const LinkFacts& facts, const Option& option) const;

  const Module& module_;
  StepFacts step_;
  const MeshSetting& setting_;
};

}  // namespace pipeshard
