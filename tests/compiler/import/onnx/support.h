// Runs imported graphs through the reference evaluation, and writes small models by hand.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/ir/array.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/proto/onnx.pb.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {

// One output. State comes from `inputs` if it is there, or else from the model's files.
absl::StatusOr<Array> Forward(const Module& module, const NamedTensors& inputs, int output = 0);

// How many ops print with this prefix.
int CountOps(const Module& module, const std::string& prefix);

// Whether every op that follows from an input keeps the rows of the batch apart.
testing::AssertionResult RowsAreIndependent(const Module& module);

testing::AssertionResult AreClose(const Array& actual, const Array& expected, double tolerance);

// The state entry with this name, which must exist.
const proto::State& StateNamed(const Graph& graph, const std::string& name);

// A path in a folder that is removed when the tests end.
std::string ScratchPath(const std::string& name);

// A model whose output is "y".
class ModelBuilder {
 public:
  explicit ModelBuilder(int opset = 23);

  // A dimension is a number, or the name of a dynamic one.
  ModelBuilder& Input(const std::string& name, DType dtype, const std::vector<std::string>& dims);
  // An input that Run feeds with `data`.
  ModelBuilder& Input(const std::string& name, const Tensor& data);
  onnx::TensorProto& Initializer(const std::string& name, const Tensor& tensor);
  // As in "y = Concat(a, b) axis=1". An input may be a literal: 2, 0.5 or [1 2]. An attribute is an
  // integer, a float, a list of integers, or else a string.
  ModelBuilder& Node(const std::string& text);

  onnx::ModelProto& model() { return model_; }
  std::string Save() const;
  absl::StatusOr<Graph> Import(const OnnxOptions& options = {}) const;
  absl::StatusOr<Array> Run() const;

 private:
  std::string AddLiteral(const std::string& text);

  onnx::ModelProto model_;
  NamedTensors data_;
};

}  // namespace pipeshard
