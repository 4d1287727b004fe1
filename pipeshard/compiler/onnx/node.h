// One ONNX node while it is translated, and the table of the ops that can be.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

// What a name of the ONNX graph stands for: a tensor, or else a sequence of them.
struct Binding {
  Value tensor;
  std::vector<Value> sequence = {};
};

class OnnxNode {
 public:
  OnnxNode(const NodeProto& proto, int64_t opset, Module& module, std::vector<Binding> inputs)
      : proto_(proto), opset_(opset), module_(module), inputs_(std::move(inputs)) {}

  const NodeProto& proto() const { return proto_; }
  int64_t opset() const { return opset_; }
  Module& module() const { return module_; }

  // Invalid for an optional input that is left out.
  Value Input(int index) const;
  std::vector<Value> Inputs() const;
  const std::vector<Value>& Sequence(int index) const { return inputs_[index].sequence; }

  // The elements of an input that must be known when compiling, such as a shape.
  absl::StatusOr<Array> Known(int index) const;
  absl::StatusOr<double> KnownScalar(int index, double absent) const;
  // Empty if it is left out. Older opsets have some such inputs as the given attribute.
  absl::StatusOr<std::vector<int64_t>> KnownInts(int index, const char* attribute = "");

  // Attributes. A node with one that its translation never asked for is refused.
  const AttributeProto* Attribute(const std::string& name);
  int64_t Int(const std::string& name, int64_t absent);
  double Float(const std::string& name, double absent);
  std::string String(const std::string& name, const std::string& absent);
  // The attribute "axis", as a non-negative axis of the first input.
  absl::StatusOr<int> Axis(int64_t absent);
  // For an attribute that cannot change the result here, such as a choice of precision.
  void Ignore(const std::string& name) { Attribute(name); }
  absl::Status CheckAllAttributesRead() const;

  // The outputs after the first, in order.
  void AddOutput(Value value) { later_outputs_.push_back(value); }
  const std::vector<Value>& later_outputs() const { return later_outputs_; }

 private:
  const NodeProto& proto_;
  int64_t opset_;
  Module& module_;
  std::vector<Binding> inputs_;
  std::set<std::string> read_;
  std::vector<Value> later_outputs_;
};

absl::StatusOr<int> CheckAxis(int64_t axis, int rank);
// Non-negative and distinct, in the given order.
absl::StatusOr<std::vector<int>> CheckAxes(const std::vector<int64_t>& axes, int rank);

// The sizes of the axes from `begin` up to `end`, and their product.
Shape Dims(Value x, int begin, int end);
int64_t SizeOfDims(Value x, int begin, int end);
// 0, 1, 2 and so on along `axis`; the other axes have size 1.
Value Positions(Module& module, int64_t count, int axis, int rank);
// The remainder with the sign of `b`, as in Python.
Value Modulo(Value a, Value b);
Value LogSoftmax(Value x);  // Along the last axis.

// A translation gives the node's first output, or an error; the module may also record one.
using Translated = absl::StatusOr<Value>;

inline constexpr int kAnyNumber = 1 << 30;

struct OpEntry {
  int min_inputs;
  int max_inputs;
  std::function<Translated(OnnxNode&)> translate;
  // From this input on they are settings or statistics, which never train.
  int first_setting = kAnyNumber;
  // In place of `translate`, for an op whose output is a sequence.
  std::function<absl::StatusOr<std::vector<Value>>(OnnxNode&)> make_sequence = {};
  bool takes_sequence = false;  // As its first input.
};

using OpTable = std::map<std::string, OpEntry>;

// One file for each family. A new op is a function and a line in its family's table.
OpTable PointwiseOps();
OpTable ShapeOps();
OpTable IndexOps();
OpTable ReductionOps();
OpTable LayerOps();
OpTable EinsumOps();
OpTable LossOps();
OpTable PadOps();
OpTable ScatterOps();
OpTable ImageOps();
OpTable ResizeOps();

const OpTable& AllOps();
// Null for an op that is not supported.
const OpEntry* FindOp(const NodeProto& node);

// The module's path and the op, as in "layers.3.mlp/linear_5", if the exporter gave them.
std::string NameOf(const NodeProto& node);
// PyTorch's record of the modules and the op that a node comes from, outermost first.
absl::string_view NamespaceOf(const NodeProto& node);

}  // namespace pipeshard::onnx
