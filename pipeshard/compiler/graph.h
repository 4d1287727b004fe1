// A model as a graph of ops, written at the full batch size and for one device.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"

namespace pipeshard {

class Module;

// A tensor in a graph; the functions of ops.h make new ones. An op that is given wrong operands
// returns an invalid value and records why in Graph::status, so one check at the end is enough.
// A value must not outlive its graph.
class Value {
 public:
  Value() = default;  // Invalid. It also stands for an optional operand that is left out.

  bool valid() const { return module_ != nullptr; }
  // An invalid value looks like a float32 scalar.
  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  // A negative axis counts from the end. An axis that does not exist has size 1.
  int64_t dim(int axis) const;

  bool operator==(const Value&) const = default;

 private:
  friend class Module;
  Value(Module* module, int id) : module_(module), id_(id) {}

  Module* module_ = nullptr;
  int id_ = -1;
};

// A new weight is drawn from this normal distribution, on the device that owns it. The values
// depend only on the job's seed, the weight's name and the element's index.
struct Initializer {
  double mean = 0;
  double deviation = 0;
};

// Copies of a Graph refer to the same graph. Not thread-safe.
class Graph {
 public:
  // Builds a model for inputs of these shapes, by name.
  using Builder = std::function<absl::StatusOr<Graph>(const std::map<std::string, Shape>&)>;

  Graph();

  // The first dimension counts the rows of a batch, and is the same for all inputs.
  Value Input(const std::string& name, const TensorType& type);
  Value Weight(const std::string& name, const Shape& shape, Initializer initializer);
  Value Constant(const Tensor& tensor);
  // Names what the model computes. A loss takes the first output.
  void Output(const std::string& name, Value value);

  // Lets Parallelism refer to a value, to end a stage there or to shard it. Returns the value.
  Value Name(const std::string& name, Value value);

  // Lets a job take batches of other shapes. Each graph that `build` gives must have this one's
  // weights. A plan keeps the function, so what it refers to must outlive the plan's jobs.
  void ForOtherShapes(Builder build);

  // The first mistake that was made while building.
  absl::Status status() const;
  // What an importer found doubtful, but not wrong.
  std::vector<std::string> warnings() const;
  std::string ToString() const;

 private:
  friend Module& ModuleOf(const Graph& graph);

  std::shared_ptr<Module> module_;
};

}  // namespace pipeshard
