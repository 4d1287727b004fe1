#include "pipeshard/compiler/import/onnx/initializers.h"

#include <algorithm>
#include <set>

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/import/onnx/file/tensors.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {
namespace {

constexpr char kKindKey[] = "pkg.torch.export.graph_signature.InputSpec.kind";
constexpr char kPersistentKey[] = "pkg.torch.export.graph_signature.InputSpec.persistent";

// Larger constants stay in the file, as buffers.
constexpr int64_t kMaxConstantElements = 256;

struct Purpose {
  proto::State::Kind kind;
  bool saved;
};

// What the exporter and the graph say about the initializers.
class Evidence {
 public:
  explicit Evidence(const GraphProto& graph) {
    for (const auto* list : {&graph.input(), &graph.value_info()}) {
      for (const ValueInfoProto& info : *list) {
        if (!info.metadata_props().empty()) infos_.emplace(info.name(), &info);
      }
    }
    has_kinds_ = std::ranges::any_of(graph.initializer(), [&](const TensorProto& tensor) {
      return !KindOf(InfoOf(tensor)).empty();
    });
    for (const NodeProto& node : graph.node()) {
      const OpEntry* op = FindOp(node);
      if (op == nullptr) continue;
      for (int i = op->first_setting; i < node.input_size(); ++i) settings_.insert(node.input(i));
    }
  }

  Purpose PurposeOf(const TensorProto& tensor, const TensorType& type) const {
    const ValueInfoProto& info = InfoOf(tensor);
    const bool is_float = IsFloat(type.dtype);
    if (KindOf(info) == "PARAMETER") {
      return {is_float ? proto::State::TRAINED_WEIGHT : proto::State::FIXED_WEIGHT, true};
    }
    if (KindOf(info) == "BUFFER") {
      return {proto::State::MODEL_BUFFER, Lookup(info.metadata_props(), kPersistentKey) != "False"};
    }
    if (!has_kinds_ && is_float) {
      if (!settings_.contains(tensor.name())) return {proto::State::TRAINED_WEIGHT, true};
      if (!type.shape.empty()) return {proto::State::MODEL_BUFFER, true};  // Statistics.
    }
    const bool is_at_hand = NumElements(type.shape) <= kMaxConstantElements && !IsExternal(tensor);
    return {is_at_hand ? proto::State::CONSTANT : proto::State::MODEL_BUFFER, false};
  }

 private:
  const ValueInfoProto& InfoOf(const TensorProto& tensor) const {
    const auto found = infos_.find(tensor.name());
    return found == infos_.end() ? ValueInfoProto::default_instance() : *found->second;
  }

  std::map<std::string, const ValueInfoProto*> infos_;
  std::set<std::string> settings_;
  bool has_kinds_ = false;
};

absl::StatusOr<Value> AddTensor(const std::string& name, const TensorProto& tensor,
                                const TensorType& type, Purpose purpose, absl::string_view file,
                                Module& module) {
  module.set_origin({.name = name});
  if (purpose.kind == proto::State::CONSTANT) {
    ASSIGN_OR_RETURN(const Tensor elements, ReadTensor(tensor, file));
    return ConstantOf(module, elements);
  }
  const Value state = AddState(module, name, purpose.kind, {ComputeType(type.dtype), type.shape});
  RETURN_IF_ERROR(module.status());
  proto::State& description = EntryOf(state).description;
  description.set_saved(purpose.saved);
  description.set_stored_type(std::string(CodeOf(type.dtype)));
  if (IsExternal(tensor) || tensor.has_inline_offset()) {
    ASSIGN_OR_RETURN(*description.mutable_file_range(), RangeOf(tensor, type));
  } else {  // The file has a list of varints, which no reader can seek in.
    ASSIGN_OR_RETURN(const Tensor elements, ReadTensor(tensor));
    description.set_literal(std::string(AsText(elements.As(state.dtype()).bytes())));
  }
  return state;
}

absl::Status AddInitializer(const TensorProto& tensor, const Evidence& evidence,
                            absl::string_view file, Scope& scope) {
  ASSIGN_OR_RETURN(const TensorType type, TypeOf(tensor));
  const Purpose purpose = evidence.PurposeOf(tensor, type);
  ASSIGN_OR_RETURN(const Value value,
                   AddTensor(tensor.name(), tensor, type, purpose, file, scope.module));
  scope.bindings[tensor.name()] = {.tensor = value, .declared = type.dtype};
  if (purpose.kind == proto::State::TRAINED_WEIGHT) scope.weight_types.insert(type.dtype);
  return absl::OkStatus();
}

// Matrices are enough to cut the model into stages. Nothing says that they are meant to train.
absl::Status AddIfConstantMatrix(const NodeProto& node, Scope& scope) {
  if (node.op_type() != "Constant" || node.output_size() != 1 || node.attribute_size() != 1) {
    return absl::OkStatus();
  }
  const TensorProto& tensor = node.attribute(0).t();
  const absl::StatusOr<TensorType> type = TypeOf(tensor);
  if (!type.ok() || !IsFloat(type->dtype) || IsExternal(tensor) || tensor.has_inline_offset() ||
      std::ranges::count_if(type->shape, [](int64_t size) { return size > 1; }) < 2) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Value value,
                   AddTensor(node.output(0), tensor, *type, {proto::State::FIXED_WEIGHT, false}, "",
                             scope.module));
  scope.bindings[node.output(0)] = {.tensor = value, .declared = type->dtype, .producer = &node};
  scope.weight_types.insert(type->dtype);
  return absl::OkStatus();
}

}  // namespace

absl::string_view KindOf(const ValueInfoProto& info) {
  return Lookup(info.metadata_props(), kKindKey);
}

absl::Status AddInitializers(const ModelFile& file, Scope& scope) {
  const GraphProto& graph = file.model.graph();
  const Evidence evidence(graph);
  for (const TensorProto& tensor : graph.initializer()) {
    RETURN_IF_ERROR(At(absl::StrCat("initializer '", tensor.name(), "'"),
                       AddInitializer(tensor, evidence, file.bytes, scope)));
  }
  if (!scope.weight_types.empty()) return absl::OkStatus();
  for (const NodeProto& node : graph.node()) {
    RETURN_IF_ERROR(
        At(absl::StrCat("Constant node '", NameOf(node), "'"), AddIfConstantMatrix(node, scope)));
  }
  if (!scope.weight_types.empty()) {
    scope.module.tables().trainable = InvalidArgument(
        scope.module.tables().model_path, " cannot be trained: its weights are Constant nodes; ",
        "turn them into initializers");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::onnx
