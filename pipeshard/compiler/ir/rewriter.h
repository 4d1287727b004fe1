// Passes do not change a module: they copy it, node by node, and replace some on the way.
#pragma once

#include <functional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

class Rewriter {
 public:
  // Gives the new results of a node, or nothing to have it copied. Its operands are already mapped,
  // and new nodes get its origin.
  using Replace = std::function<std::vector<Value>(Rewriter& rewriter, const Node& node)>;

  // Visits every node in order. The tables and the origins follow the values.
  static Module Run(const Module& source, const Replace& replace);

  Module& target() { return target_; }
  // The new value for a value of the source that has been visited.
  Value Map(int value) { return target_.Handle(values_[value]); }
  // The same for any value. Those of its nodes whose turn has not come are copied now, as they are.
  Value MapAhead(int value);
  std::vector<Value> Operands(const Node& node);

 private:
  friend Module Prune(const Module& module);

  explicit Rewriter(const Module& source);
  std::vector<Value> Copy(const Node& node);
  bool WasReplacedByOperand(const Node& node) const;
  void Visit(NodeId id, const Replace& replace);
  Module Finish();

  const Module& source_;
  Module target_;
  std::vector<int> values_;
  ByNode<NodeId> nodes_;
};

// Drops the nodes that no output, first value or update needs. Inputs and state all stay.
Module Prune(const Module& module);

}  // namespace pipeshard
