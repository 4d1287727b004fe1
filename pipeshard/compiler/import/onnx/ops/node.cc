#include "pipeshard/compiler/import/onnx/ops/node.h"

#include <algorithm>
#include <array>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/file/reader.h"
#include "pipeshard/compiler/ops/evaluate.h"

namespace pipeshard::onnx {

absl::string_view Trail::call() const {
  if (binding_ == nullptr || binding_->producer == nullptr) return {};
  return AtenCall(*binding_->producer).name();
}

Trail Trail::Through(const std::string& op_type, int index) const {
  const NodeProto* node = binding_ == nullptr ? nullptr : binding_->producer;
  if (node == nullptr || node->op_type() != op_type || index >= node->input_size()) {
    return {*scope_, nullptr};
  }
  const auto found = scope_->bindings.find(node->input(index));
  return {*scope_, found == scope_->bindings.end() ? nullptr : &found->second};
}

DType OnnxNode::DeclaredTypeOf(Value result) const {
  if (declared_) return *declared_;
  for (const Binding& input : inputs_) {
    if (ComputeType(input.declared) == result.dtype()) return input.declared;
  }
  return result.dtype();
}

Value OnnxNode::Input(int index) const {
  return index < std::ssize(inputs_) ? inputs_[index].tensor : Value();
}

std::vector<Value> OnnxNode::Inputs() const {
  std::vector<Value> values(inputs_.size());
  std::ranges::transform(inputs_, values.begin(), &Binding::tensor);
  return values;
}

absl::StatusOr<Array> OnnxNode::Known(int index) const {
  constexpr int64_t kMaxKnownElements = 1 << 20;
  std::optional<Array> array = ConstantValue(Input(index), kMaxKnownElements);
  if (array) return *std::move(array);
  return InvalidArgument("input '", proto_.input(index), "' must be known when compiling, but ",
                         "depends on the data, a weight or a file that cannot be read");
}

absl::StatusOr<double> OnnxNode::KnownScalar(int index, double absent) const {
  if (!Input(index).valid()) return absent;
  ASSIGN_OR_RETURN(const Array array, Known(index));
  if (array.size() != 1) return InvalidArgument("input '", proto_.input(index), "' is no scalar");
  return array[0];
}

absl::StatusOr<std::vector<int64_t>> OnnxNode::KnownInts(int index, const char* attribute) {
  if (const AttributeProto* list = Attribute(attribute)) {
    return std::vector(list->ints().begin(), list->ints().end());
  }
  if (!Input(index).valid()) return std::vector<int64_t>();
  ASSIGN_OR_RETURN(const Array array, Known(index));
  std::vector<int64_t> integers(array.size());
  std::ranges::transform(array.values, integers.begin(), SaturateToInt64);
  return integers;
}

const AttributeProto* OnnxNode::Attribute(const std::string& name) {
  read_.insert(name);
  const auto found = std::ranges::find(proto_.attribute(), name, &AttributeProto::name);
  return found == proto_.attribute().end() ? nullptr : &*found;
}

int64_t OnnxNode::Int(const std::string& name, int64_t absent) {
  const AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? absent : attribute->i();
}

double OnnxNode::Float(const std::string& name, double absent) {
  const AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? absent : attribute->f();
}

std::string OnnxNode::String(const std::string& name, const std::string& absent) {
  const AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? absent : attribute->s();
}

absl::StatusOr<std::string> OnnxNode::OneOf(const char* name,
                                            const std::vector<std::string>& choices) {
  std::string value = String(name, choices[0]);
  if (std::ranges::count(choices, value) > 0) return value;
  return InvalidArgument(name, " '", value, "' is not supported");
}

absl::StatusOr<int> OnnxNode::Axis(int64_t absent) {
  return CheckAxis(Int("axis", absent), Input(0).rank());
}

absl::Status OnnxNode::CheckAllAttributesRead() const {
  for (const AttributeProto& attribute : proto_.attribute()) {
    if (!read_.contains(attribute.name())) {
      return InvalidArgument("its attribute '", attribute.name(), "' is not supported");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int> CheckAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    return InvalidArgument("a tensor of rank ", rank, " has no axis ", axis);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

absl::StatusOr<std::vector<int>> CheckAxes(const std::vector<int64_t>& axes, int rank) {
  if (rank > kMaxRank) return InvalidArgument("a tensor has at most ", kMaxRank, " axes");
  std::vector<int> checked;
  for (int64_t given : axes) {
    ASSIGN_OR_RETURN(const int axis, CheckAxis(given, rank));
    if (std::ranges::count(checked, axis) > 0) return InvalidArgument("axis ", given, " repeats");
    checked.push_back(axis);
  }
  return checked;
}

bool WrapsIndices(const OnnxNode& node) {
  constexpr std::array kStrict = {"embedding",   "gather",         "index_select", "scatter",
                                  "scatter_add", "scatter_reduce", "one_hot"};
  return std::ranges::count(kStrict, node.call().name()) == 0;
}

const OpTable& AllOps() {
  static const OpTable kOps = [] {
    OpTable all;
    for (const auto family :
         {PointwiseOps, CastOps, ShapeOps, IndexOps, ReductionOps, LayerOps, EinsumOps, LossOps,
          PadOps, ScatterOps, ImageOps, ResizeOps, RecurrentOps}) {
      all.merge(family());
    }
    return all;
  }();
  return kOps;
}

const OpEntry* FindOp(const NodeProto& node) {
  const auto found = AllOps().find(node.op_type());
  return found != AllOps().end() && IsStandardDomain(node.domain()) ? &found->second : nullptr;
}

}  // namespace pipeshard::onnx
