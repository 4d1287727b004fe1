#include "pipeshard/compiler/onnx/initializers.h"

#include <algorithm>
#include <set>

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/onnx/node.h"
#include "pipeshard/compiler/onnx/tensors.h"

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

absl::StatusOr<Value> AddInitializer(const TensorProto& tensor, const Evidence& evidence,
                                     absl::string_view file, Module& module) {
  ASSIGN_OR_RETURN(const TensorType type, TypeOf(tensor));
  const Purpose purpose = evidence.PurposeOf(tensor, type);
  module.set_origin({.name = tensor.name()});
  if (purpose.kind == proto::State::CONSTANT) {
    ASSIGN_OR_RETURN(const Tensor elements, ReadTensor(tensor, file));
    return ConstantOf(module, elements);
  }
  const Value state =
      AddState(module, tensor.name(), purpose.kind, {ComputeType(type.dtype), type.shape});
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

}  // namespace

absl::string_view KindOf(const ValueInfoProto& info) {
  return Lookup(info.metadata_props(), kKindKey);
}

absl::StatusOr<std::map<std::string, Value>> AddInitializers(const ModelFile& file,
                                                             Module& module) {
  const Evidence evidence(file.model.graph());
  std::map<std::string, Value> values;
  for (const TensorProto& tensor : file.model.graph().initializer()) {
    ASSIGN_OR_RETURN(values[tensor.name()],
                     At(absl::StrCat("initializer '", tensor.name(), "'"),
                        AddInitializer(tensor, evidence, file.bytes, module)));
  }
  return values;
}

}  // namespace pipeshard::onnx
