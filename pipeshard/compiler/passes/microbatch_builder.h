// Appends nodes with their layouts over time, and turns microbatches' values into whole ones and
// back.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

AxisLayout TimeLayoutOf(Value value);
bool IsPartialInTime(Value value);
bool IsSplitInTime(Value value);

// A node of any module, with operands in the one that is being built.
struct NodeCall {
  FactorRule rule() const { return node.op->Factors(types).WithoutPositions(); }
  // The part of the op's factors along which its split operands are all split, if it can be summed.
  std::optional<FactorRule::Part> BatchPart() const;
  // Whether it only adds or reshapes partial sums, so that they can share an accumulator.
  bool PassesSumsOn() const;

  const Node& node;
  OpTypes types;
  std::vector<Value> operands = {};
};

class MicrobatchBuilder {
 public:
  // Whether the rows of a whole value are picked from it, and not computed again for each tile.
  using IsLookedUp = std::function<bool(Value)>;

  MicrobatchBuilder(Module& target, int64_t batch, bool has_one_microbatch, IsLookedUp is_looked_up)
      : target_(target),
        batch_(batch),
        has_one_microbatch_(has_one_microbatch),
        is_looked_up_(std::move(is_looked_up)) {}

  std::vector<Value> Append(const NodeCall& call, const AxisLayout& layout);
  std::vector<Value> AppendSplit(NodeCall call, const FactorRule::Part& part);
  // The value of all microbatches: the sum of a partial one, or the joined rows of a split one.
  Value Whole(Value value);
  // Appends a formula that treats the rows of its first value apart. The others are whole.
  using Formula = std::function<Value(const std::vector<Value>&)>;
  Value Apply(const std::vector<Value>& values, const Formula& rowwise);

 private:
  Value Join(Value value);
  Value JoinIntegers(Value value);
  Value TileOf(Value whole, const DimFactor& place);
  Value LookUpTile(Value whole, const DimFactor& place);

  Module& target_;
  int64_t batch_;
  bool has_one_microbatch_;
  IsLookedUp is_looked_up_;
  std::map<int, Value> wholes_;
  std::map<std::pair<int, DimFactor>, Value> tiles_;
};

}  // namespace pipeshard
