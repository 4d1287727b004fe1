// One ONNX node while it is translated, and the table of the ops that can be.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/compiler/import/onnx/file/aten_call.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

// What a name of the ONNX graph stands for: a tensor, or else a sequence of them.
struct Binding {
  Value tensor;
  std::vector<Value> sequence = {};
  DType declared = DType::kFloat32;  // The file's type, which may be narrower than the value's.
  const NodeProto* producer = nullptr;
};

// What the nodes before one have left for it.
struct Scope {
  Module& module;
  int64_t opset = 0;
  std::map<std::string, Binding> bindings = {};
  std::set<DType> weight_types = {};  // As the file stores them.
  bool is_from_pytorch = false;
};

// A tensor, from which a translation can follow the ONNX nodes backwards.
class Trail {
 public:
  Trail(const Scope& scope, const Binding* binding) : scope_(&scope), binding_(binding) {}

  // Invalid once a step has not matched.
  Value value() const { return binding_ == nullptr ? Value() : binding_->tensor; }
  // The name of the PyTorch call that made the tensor, or nothing.
  absl::string_view call() const;
  // An input of the node that made the tensor, which must be of this type.
  Trail Through(const std::string& op_type, int index = 0) const;

 private:
  const Scope* scope_;
  const Binding* binding_;
};

class OnnxNode {
 public:
  OnnxNode(const NodeProto& proto, const Scope& scope, std::vector<Binding> inputs)
      : proto_(proto), call_(proto), scope_(scope), inputs_(std::move(inputs)) {}

  const NodeProto& proto() const { return proto_; }
  const AtenCall& call() const { return call_; }
  const Scope& scope() const { return scope_; }
  int64_t opset() const { return scope_.opset; }
  Module& module() const { return scope_.module; }

  // Invalid for an optional input that is left out.
  Value Input(int index) const;
  std::vector<Value> Inputs() const;
  const std::vector<Value>& Sequence(int index) const { return inputs_[index].sequence; }
  Trail Follow(int index) const { return {scope_, &inputs_[index]}; }

  // The file's type of an input or a result. Unless the translation declares one, a result has
  // that of the first input which is computed in the same type.
  DType DeclaredType(int index) const { return inputs_[index].declared; }
  DType DeclaredTypeOf(Value result) const;
  void Declare(DType dtype) { declared_ = dtype; }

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
  // Whose default is the first choice.
  absl::StatusOr<std::string> OneOf(const char* name, const std::vector<std::string>& choices);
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
  AtenCall call_;
  const Scope& scope_;
  std::vector<Binding> inputs_;
  std::optional<DType> declared_;
  std::set<std::string> read_;
  std::vector<Value> later_outputs_;
};

absl::StatusOr<int> CheckAxis(int64_t axis, int rank);
// Non-negative and distinct, in the given order.
absl::StatusOr<std::vector<int>> CheckAxes(const std::vector<int64_t>& axes, int rank);

// ONNX counts a negative index from the end. To many of PyTorch's calls it is a mistake.
bool WrapsIndices(const OnnxNode& node);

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
OpTable CastOps();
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
OpTable RecurrentOps();

const OpTable& AllOps();
// Null for an op that is not supported.
const OpEntry* FindOp(const NodeProto& node);

}  // namespace pipeshard::onnx
