// The ways in which each link of a chain may be split. They follow from the factor rules alone.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/passes/chain.h"
#include "pipeshard/compiler/sharding/grid.h"
#include "pipeshard/compiler/sharding/mesh_layout.h"

namespace pipeshard {

// A link's backward ops split the same factors, so its option fixes the layouts of its gradients
// too.
struct Option {
  MeshLayout OperandGradient(int operand) const;
  MeshLayout ResultGradient() const;

  Strategy strategy;
  // The axes without a part along which partial gradients pass through, to be summed further
  // back.
  MeshAxes defers_sum = 0;
  std::vector<MeshLayout> operands;
  std::vector<MeshLayout> results;
  // Whether it leaves a matrix of weights whole along an axis that was asked to split weights, or
  // needs weights in another layout than an earlier plan gave them.
  bool disobeys = false;
};

class OptionFinder {
 public:
  // Refuses a sharding for a name that the model lacks.
  static absl::StatusOr<OptionFinder> Create(const Module& module, const Chain& chain,
                                             const Parallelism& given);

  // Where a link runs, in a module whose state an earlier plan has placed.
  struct LinkHome {
    MeshId mesh;
    bool gathers_weights = false;  // As a mesh does that shards its state.
  };
  // By link.
  void SetHomes(std::vector<LinkHome> homes) { homes_ = std::move(homes); }

  // For a mesh whose `wide` axes have several devices. There may be none.
  std::vector<Option> OptionsOf(int link, const std::vector<AxisKind>& kinds, MeshAxes wide) const;
  // Links with equal keys, ops and types have equal options.
  std::string KeyOf(int link) const;
  // The part that counts the rows of the batch, if the link has one.
  std::optional<FactorRule::Part> BatchPart(int link) const;
  // Whether it counts the tokens that attention runs over, or their periods.
  bool TouchesSequence(int link, const FactorRule::Part& part) const;
  std::optional<FactorRule::Part> ExpertPart(int link) const;
  // The fewest that a routed product has; 0 if there is none.
  int64_t CountExperts() const;
  // Whether it counts the heads of some attention.
  bool CountsHeads(int link, const FactorRule::Part& part) const {
    return head_parts_[link].contains(part);
  }
  // The most devices that some attention's queries split over; 0 if there are none.
  int64_t most_context() const { return most_context_; }

  // The value that an operand only shows another way, and the layout that the option gives that.
  std::pair<int, MeshLayout> Behind(int link, int operand, const Option& option) const;

  // Whether the value is the same for all microbatches, and depends on weights.
  bool IsWeightLike(int value) const;

 private:
  OptionFinder(const Module& module, const Chain& chain);
  const Node& NodeOf(int link) const { return module_.node(chain_.links[link]); }

  void FindParts();
  void FindSequenceParts();
  void FindHeadParts();
  void Propagate(std::vector<std::set<FactorRule::Part>>& parts) const;
  std::optional<int> QueryFactor(int link) const;
  std::vector<FactorRule::Part> PartsAlong(int link, AxisKind kind,
                                           const std::vector<AxisKind>& all) const;
  void KeepSlotRows(int link, int axis, Option& option) const;
  std::vector<Option> Combinations(int link, const std::vector<AxisKind>& kinds,
                                   MeshAxes wide) const;
  bool LeavesWeightsWhole(int link, const Option& option, int axis) const;
  // The given sharding for a value or for the weight that it shows, if there is one.
  const ValueSharding* GivenFor(int value) const;
  bool Obeys(int value, const MeshLayout& layout) const;
  // Where the weight that a link's operand shows has been placed. Null if it has not.
  const proto::Location* HomeOf(int link, int value) const;
  bool MovesWeights(int link, const Option& option) const;

  const Module& module_;
  const Chain& chain_;
  std::map<int, ValueSharding> given_values_;
  std::vector<LinkHome> homes_;
  std::vector<bool> from_weights_;
  std::vector<FactorRule> rules_;  // By link.
  std::vector<std::vector<FactorRule::Part>> parts_;
  std::vector<std::vector<FactorRule::Part>> sequence_parts_;
  std::vector<std::set<FactorRule::Part>> head_parts_;
  int64_t most_context_ = 0;
};

}  // namespace pipeshard
