// How ops add nodes. A graph is simplified as it grows, so no pass has to run to a fixed point.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Whether all are valid and from one graph. If not, the graph already holds an error.
bool Usable(const std::vector<Value>& values);

// The axis as a non-negative number; or nothing, with an error in the graph that names `op`.
std::optional<int> ResolveAxis(const char* op, Value x, int axis);

// Records "op(types of the operands): why" and returns an invalid value.
Value Refuse(const std::string& op, const std::vector<Value>& operands, const std::string& why);

// Adds a node with checked operands, of which it has at least one, or finds simpler values for its
// results. Small constants are folded. A broadcast moves past every op that treats the copies
// alike, so a mask that is the same for each row is computed once, and never at the batch's size.
std::vector<Value> Emit(const std::shared_ptr<const Op>& op, const std::vector<Value>& operands,
                        const std::vector<TensorType>& results);

template <typename OpClass, typename Attributes>
Value Emit(Attributes attributes, const std::vector<Value>& operands, const TensorType& result) {
  return Emit(std::make_shared<OpClass>(std::move(attributes)), operands, {result})[0];
}

}  // namespace pipeshard
