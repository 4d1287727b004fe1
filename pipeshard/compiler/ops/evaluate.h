// The reference evaluation of a graph, for tests and for constants. It is far too slow to train.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Rounds floats to float32, as a device would hold them.
void RoundToType(Array& array);

// Evaluates values on demand, and remembers them.
class Evaluator {
 public:
  enum class Precision { kDouble, kDevice };
  // Gives the value of an input or a state node.
  using Sources = std::function<absl::StatusOr<Array>(const Node&)>;

  Evaluator(const Module& module, Sources sources, Precision precision)
      : module_(module), sources_(std::move(sources)), precision_(precision) {}

  absl::StatusOr<Array> Evaluate(int value);

 private:
  absl::Status EvaluateNode(const Node& node);

  const Module& module_;
  Sources sources_;
  Precision precision_;
  std::map<int, Array> known_;
};

// The elements of a value that depends only on constants and on the model's buffers. Nothing for
// any other value, or where some part has more than `max_elements`.
std::optional<Array> ConstantValue(Value value, int64_t max_elements);

}  // namespace pipeshard
