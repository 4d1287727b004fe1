// Walks an ONNX graph and translates its nodes in order.
#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "pipeshard/base/file.h"
#include "pipeshard/compiler/import/onnx/initializers.h"
#include "pipeshard/compiler/import/onnx/inputs.h"
#include "pipeshard/compiler/import/onnx/lost_calls.h"
#include "pipeshard/compiler/import/onnx/lost_weights.h"
#include "pipeshard/compiler/import/onnx/mutations.h"
#include "pipeshard/compiler/import/onnx/ops/aten_rules.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/compiler/rebuild/rebuild.h"
#include "pipeshard/plan/state/state_reader.h"

namespace pipeshard {
namespace onnx {
namespace {

using Nodes = std::vector<const NodeProto*>;

// The nodes that an output needs, and the names that they and the outputs read.
Nodes LiveNodes(const GraphProto& graph, std::set<std::string>& needed) {
  for (const ValueInfoProto& output : graph.output()) needed.insert(output.name());
  const auto is_needed = [&](const std::string& name) {
    return !name.empty() && needed.contains(name);
  };
  Nodes nodes;
  for (int i = graph.node_size() - 1; i >= 0; --i) {
    const NodeProto& node = graph.node(i);
    if (std::ranges::none_of(node.output(), is_needed)) continue;
    needed.insert(node.input().begin(), node.input().end());
    nodes.push_back(&node);
  }
  std::ranges::reverse(nodes);
  return nodes;
}

absl::Status CheckSupported(const GraphProto& graph, const Nodes& live) {
  constexpr size_t kNamesShown = 3;
  const bool all_known = std::ranges::all_of(live, [](const auto* node) { return FindOp(*node); });
  if (all_known) return absl::OkStatus();
  // An op with a subgraph may read any name, so here no node counts as dead.
  std::map<std::string, std::vector<std::string>> names;
  for (const NodeProto& node : graph.node()) {
    if (FindOp(node) != nullptr) continue;
    const std::string domain = IsStandardDomain(node.domain()) ? "" : node.domain() + ".";
    names[domain + node.op_type()].push_back(NameOf(node));
  }
  std::string message =
      "the model has ops that are not supported (docs/models.md lists those that are):";
  for (const auto& [op, nodes] : names) {
    const auto shown = absl::MakeConstSpan(nodes).subspan(0, kNamesShown);
    absl::StrAppend(&message, "\n  ", op, ": ", absl::StrJoin(shown, ", "));
    if (nodes.size() > kNamesShown) {
      absl::StrAppend(&message, " and ", nodes.size() - kNamesShown, " more");
    }
  }
  return InvalidArgument(message);
}

class Importer {
 public:
  Importer(const ModelFile& file, Module& module)
      : file_(file), module_(module), scope_{module, file.opset}, copies_(file.model.graph()) {}

  absl::Status Run(const OnnxOptions& options) {
    const GraphProto& graph = file_.model.graph();
    if (graph.output().empty()) return InvalidArgument("the model has no output");
    for (const std::string& name : MutatedValues(graph)) needed_.insert(name);
    scope_.is_from_pytorch = file_.model.producer_name() == "pytorch";
    const Nodes nodes = LiveNodes(graph, needed_);
    RETURN_IF_ERROR(CheckSupported(graph, nodes));
    RETURN_IF_ERROR(AddSources(options));
    for (const NodeProto* node : nodes) {
      const std::string name = NameOf(*node);
      module_.set_origin({.name = name});
      RETURN_IF_ERROR(At(absl::StrCat(node->op_type(), " node '", name, "'"), AddNode(*node)));
    }
    for (const ValueInfoProto& output : graph.output()) {
      ASSIGN_OR_RETURN(const Binding binding, At("output", Find(output.name(), false)));
      module_.tables().outputs.push_back({output.name(), Module::IdOf(binding.tensor)});
    }
    return AddMutations(graph, scope_);
  }

 private:
  absl::Status AddSources(const OnnxOptions& options) {
    ASSIGN_OR_RETURN(const auto inputs, BindInputs(file_.model.graph(), options));
    for (const BoundInput& input : inputs) {
      module_.set_origin({.name = input.name});
      copies_.NoteInput(input.name, input.type.shape);
      const TensorType computed = {ComputeType(input.type.dtype), input.type.shape};
      scope_.bindings[input.name] = {.tensor = AddInput(module_, input.name, computed),
                                     .declared = input.type.dtype};
    }
    RETURN_IF_ERROR(module_.status());
    RETURN_IF_ERROR(AddInitializers(file_, scope_));
    return module_.status();
  }

  absl::StatusOr<Binding> Find(const std::string& name, bool is_sequence) const {
    const auto found = scope_.bindings.find(name);
    if (found == scope_.bindings.end()) {
      return InvalidArgument("nothing before it defines '", name, "'; if that is a weight, export ",
                             "with export_params=True");
    }
    if (found->second.tensor.valid() == is_sequence) {
      return InvalidArgument("'", name, "' must be a ", is_sequence ? "sequence" : "tensor");
    }
    return found->second;
  }

  absl::StatusOr<std::vector<Binding>> InputsOf(const NodeProto& node, const OpEntry& op) const {
    if (node.input_size() < op.min_inputs || node.input_size() > op.max_inputs) {
      return InvalidArgument("it cannot take ", node.input_size(), " inputs");
    }
    std::vector<Binding> inputs(node.input_size());
    for (int i = 0; i < node.input_size(); ++i) {
      if (node.input(i).empty() && i >= op.min_inputs) continue;
      ASSIGN_OR_RETURN(inputs[i], Find(node.input(i), i == 0 && op.takes_sequence));
      ASSIGN_OR_RETURN(inputs[i].tensor, copies_.Restore(node, node.input(i), inputs[i].tensor));
    }
    return inputs;
  }

  absl::StatusOr<std::vector<Binding>> Translate(const NodeProto& proto) {
    const OpEntry& op = *FindOp(proto);
    ASSIGN_OR_RETURN(std::vector<Binding> inputs, InputsOf(proto, op));
    OnnxNode node(proto, scope_, std::move(inputs));
    std::vector<Binding> outputs(1);
    if (op.make_sequence) {
      ASSIGN_OR_RETURN(outputs[0].sequence, op.make_sequence(node));
    } else {
      ASSIGN_OR_RETURN(const Value plain, op.translate(node));
      RETURN_IF_ERROR(module_.status());
      ASSIGN_OR_RETURN(outputs[0].tensor, ObeyAtenCall(node, plain));
    }
    RETURN_IF_ERROR(module_.status());
    RETURN_IF_ERROR(node.CheckAllAttributesRead());
    for (Value value : node.later_outputs()) outputs.push_back({value});
    for (Binding& output : outputs) {
      output.declared =
          op.make_sequence ? node.DeclaredType(0) : node.DeclaredTypeOf(output.tensor);
      output.producer = &proto;
    }
    return outputs;
  }

  absl::Status AddNode(const NodeProto& node) {
    const auto source = scope_.bindings.find(node.output(0));
    if (source != scope_.bindings.end() && source->second.producer == &node)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(std::vector<Binding> outputs, Translate(node));
    for (int i = 0; i < node.output_size(); ++i) {
      const std::string& name = node.output(i);
      if (name.empty() || !needed_.contains(name)) continue;
      if (i >= std::ssize(outputs)) {
        return InvalidArgument("its optional output '", name, "' is not supported");
      }
      if (!scope_.bindings.emplace(name, std::move(outputs[i])).second) {
        return InvalidArgument("'", name, "' is defined twice");
      }
    }
    return absl::OkStatus();
  }

  const ModelFile& file_;
  Module& module_;
  Scope scope_;
  LostCopies copies_;
  std::set<std::string> needed_;
};

// The model's fingerprint covers only its own file. Data that is absent can still be planned for.
void NoteExternalData(ModuleTables& tables) {
  StateReader reader(tables.model_path);
  for (StateEntry& entry : tables.state) {
    proto::State& state = entry.description;
    if (state.file_range().file().empty()) continue;
    state.set_source_fingerprint(reader.SampleFingerprint(state).value_or(0));
  }
}

// A link to the model is not followed: its external data lies beside the link.
std::string AbsolutePath(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  return ResolvePath(folder) / path.filename();
}

}  // namespace
}  // namespace onnx

absl::StatusOr<Graph> ImportOnnx(const std::string& path, const OnnxOptions& options) {
  ASSIGN_OR_RETURN(const onnx::ModelFile file, onnx::ReadModelFile(path));
  Module module;
  module.tables().model_path = onnx::AbsolutePath(path);
  RETURN_IF_ERROR(At(path, onnx::Importer(file, module).Run(options)));
  onnx::ReportLostWeights(file.model.graph(), module.tables());
  onnx::ReportLostDetach(file.model.graph(), module.tables());
  module.tables().model_fingerprint = Fingerprint(file.bytes);
  onnx::NoteExternalData(module.tables());
  Graph graph;
  ModuleOf(graph) = Rebuild(module);
  RETURN_IF_ERROR(graph.status());
  graph.ForOtherShapes(
      [path = module.tables().model_path](const std::map<std::string, Shape>& shapes) {
        return ImportOnnx(path, {.batch = shapes.begin()->second[0], .data_shapes = shapes});
      });
  return graph;
}

}  // namespace pipeshard
