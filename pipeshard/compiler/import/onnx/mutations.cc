#include "pipeshard/compiler/import/onnx/mutations.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/import/onnx/file/aten_call.h"
#include "pipeshard/compiler/import/onnx/file/reader.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard::onnx {
namespace {

constexpr char kBufferMutation[] = "BUFFER_MUTATION";

StateEntry* FindState(const Scope& scope, const std::string& name) {
  const auto binding = scope.bindings.find(name);
  if (binding == scope.bindings.end() || Match<StateSource>(binding->second.tensor) == nullptr)
    return nullptr;
  return &EntryOf(binding->second.tensor);
}

// Whether the name is that of a batch norm's count, which grows with each call.
bool CountBatches(const GraphProto& graph, const Scope& scope, absl::string_view name) {
  StateEntry* count = FindState(scope, std::string(name));
  if (!absl::ConsumeSuffix(&name, "num_batches_tracked")) return false;
  const StateEntry* mean = FindState(scope, absl::StrCat(name, "running_mean"));
  if (mean == nullptr || mean->updated < 0) return false;
  const auto calls = std::ranges::count_if(graph.node(), [&](const NodeProto& node) {
    const StateEntry* own = node.op_type() == "BatchNormalization" && node.input_size() > 3
                                ? FindState(scope, node.input(3))
                                : nullptr;
    return own == mean;
  });
  if (count != nullptr)
    count->updated = Module::IdOf(scope.module.Handle(count->value) + static_cast<double>(calls));
  return true;
}

bool AddMutation(const GraphProto& graph, const Scope& scope, const SignatureEntry& mutation) {
  if (CountBatches(graph, scope, mutation.target)) return true;
  StateEntry* state = FindState(scope, mutation.target);
  if (state == nullptr) return false;
  if (state->updated >= 0) return true;  // By its batch norm.
  const auto next = scope.bindings.find(mutation.name);
  if (next == scope.bindings.end() ||
      next->second.tensor.type() != scope.module.value(state->value).type)
    return false;
  state->updated = Module::IdOf(next->second.tensor);
  return state->updated != state->value;
}

// Not even the signature shows the statistics that they keep.
absl::Status CheckInstanceNorms(const GraphProto& graph) {
  for (const NodeProto& node : graph.node()) {
    const AtenCall call(node);
    if (call.name() == "instance_norm" && call.Argument(3, "running_mean") &&
        call.Argument(5, "use_input_stats") == "True") {
      return InvalidArgument("aten.instance_norm at '", NameOf(node),
                             "' updates running statistics, and the file does not show how; ",
                             "call eval() on it before exporting, to use them as they are");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> MutatedValues(const GraphProto& graph) {
  std::vector<std::string> names;
  for (const SignatureEntry& mutation : SignatureEntries(graph, kBufferMutation)) {
    const bool is_of_norm = absl::EndsWith(mutation.target, "running_mean") ||
                            absl::EndsWith(mutation.target, "running_var");
    if (!is_of_norm || !absl::StartsWith(mutation.name, "getitem")) names.push_back(mutation.name);
  }
  return names;
}

absl::Status AddMutations(const GraphProto& graph, const Scope& scope) {
  RETURN_IF_ERROR(CheckInstanceNorms(graph));
  std::vector<std::string> lost;
  for (const SignatureEntry& mutation : SignatureEntries(graph, kBufferMutation)) {
    if (!AddMutation(graph, scope, mutation)) lost.push_back("'" + mutation.target + "'");
  }
  for (const SignatureEntry& mutation : SignatureEntries(graph, "PARAMETER_MUTATION"))
    lost.push_back("'" + mutation.target + "'");
  if (lost.empty()) return absl::OkStatus();
  constexpr size_t kShown = 4;
  return InvalidArgument("forward() updates ", JoinSome(lost, kShown, ", "), " in place, and the ",
                         "file does not show how; use the Python package, or export after ",
                         "model.eval()");
}

}  // namespace pipeshard::onnx
