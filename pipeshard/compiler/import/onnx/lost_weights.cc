#include "pipeshard/compiler/import/onnx/lost_weights.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "pipeshard/compiler/import/onnx/initializers.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {
namespace {

constexpr char kFoldedFromKey[] = "pkg.onnxscript.optimizer.folded_from";
constexpr char kRewriteRuleKey[] = "pkg.onnxscript.rewriter.rule_name";

using Names = std::set<std::string>;
// The PyTorch model's parameters, each with its place in the model's order.
using Parameters = std::map<std::string, size_t>;

Parameters ParametersOf(const GraphProto& graph) {
  Parameters parameters;
  for (const SignatureEntry& entry : SignatureEntries(graph, "PARAMETER")) {
    parameters.emplace(entry.target, parameters.size());
  }
  return parameters;
}

// A parameter may also be absent because it is tied or unused, so that counts only where the
// optimizer left a trace: a mark, or an initializer that the model never had.
std::optional<std::string> FoldedParameter(const GraphProto& graph, const Parameters& parameters,
                                           const Names& initializers) {
  Names unexplained = initializers;
  std::string folded;
  for (const auto* infos : {&graph.input(), &graph.value_info()}) {
    for (const ValueInfoProto& info : *infos) {
      if (!KindOf(info).empty()) unexplained.erase(info.name());
      absl::StrAppend(&folded, Lookup(info.metadata_props(), kFoldedFromKey));
    }
  }
  const auto is_rewritten = [](const NodeProto& node) {
    return !Lookup(node.metadata_props(), kRewriteRuleKey).empty();
  };
  if (unexplained.empty() && folded.empty() && std::ranges::none_of(graph.node(), is_rewritten)) {
    return std::nullopt;
  }
  for (const auto& [name, place] : parameters) {
    if (!initializers.contains(name) || absl::StrContains(folded, "'" + name + "'")) return name;
  }
  return std::nullopt;
}

// Merging equal weights, such as those of new norms, leaves no trace but this: a module reads an
// earlier module's weight in place of its own. A tied weight keeps the last of its names instead.
std::optional<std::string> MergedParameter(const GraphProto& graph, const Parameters& parameters,
                                           const Names& initializers) {
  for (const NodeProto& node : graph.node()) {
    for (const std::string& input : node.input()) {
      if (!parameters.contains(input)) continue;
      const std::string name = NameOf(node);
      std::string own = name.substr(0, name.find('/')) + "." + input.substr(input.rfind('.') + 1);
      if (!initializers.contains(own) && parameters.contains(own) &&
          parameters.at(own) > parameters.at(input)) {
        return own;
      }
    }
  }
  return std::nullopt;
}

// PyTorch's older exporter renames the weights that it transposes, and writes a weight that equals
// another as an Identity of it, just as it writes a tied one.
std::optional<std::string> DoubtfulWeight(const GraphProto& graph, const ModuleTables& tables) {
  Names weights;
  for (const StateEntry& state : tables.state) {
    if (state.description.kind() != proto::State::TRAINED_WEIGHT) continue;
    if (absl::StartsWith(state.description.name(), "onnx::")) return state.description.name();
    weights.insert(state.description.name());
  }
  for (const NodeProto& node : graph.node()) {
    if (node.op_type() == "Identity" && node.input_size() == 1 && node.output_size() == 1 &&
        weights.contains(node.input(0))) {
      return node.output(0);
    }
  }
  return std::nullopt;
}

}  // namespace

void ReportLostWeights(const GraphProto& graph, ModuleTables& tables) {
  const Parameters parameters = ParametersOf(graph);
  if (parameters.empty()) {
    if (const std::optional<std::string> name = DoubtfulWeight(graph, tables)) {
      tables.warnings.push_back(absl::StrCat(
          "the exporter renamed or merged weights such as '", *name, "', so they may not train as ",
          "in PyTorch; export with dynamo=True and optimize=False"));
    }
    return;
  }
  Names initializers;
  for (const TensorProto& tensor : graph.initializer()) initializers.insert(tensor.name());
  std::optional<std::string> lost = FoldedParameter(graph, parameters, initializers);
  if (!lost) lost = MergedParameter(graph, parameters, initializers);
  if (lost) {
    tables.trainable = InvalidArgument(
        tables.model_path, " cannot be trained: the exporter's optimizer folded or ",
        "merged weights such as '", *lost, "'; export with optimize=False");
  }
}

}  // namespace pipeshard::onnx
