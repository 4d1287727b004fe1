#include "pipeshard/compiler/import/onnx/file/mutations.h"

#include <string>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/import/onnx/file/aten_call.h"
#include "pipeshard/compiler/import/onnx/file/reader.h"

namespace pipeshard::onnx {
namespace {

bool UpdatesStatistics(const AtenCall& call) {
  if (call.name() == "_native_batch_norm_legit_functional") {
    return call.Argument(5, "training") != "False";
  }
  return call.name() == "instance_norm" && call.Argument(3, "running_mean") &&
         call.Argument(5, "use_input_stats") == "True";
}

}  // namespace

absl::Status CheckNoMutations(const GraphProto& graph) {
  for (const NodeProto& node : graph.node()) {
    if (const AtenCall call(node); UpdatesStatistics(call)) {
      return InvalidArgument("aten.", call.name(), " at '", NameOf(node),
                             "': ", kNoRunningStatistics);
    }
  }
  std::vector<std::string> targets;
  for (const char* kind : {"BUFFER_MUTATION", "PARAMETER_MUTATION"}) {
    for (const std::string& target : SignatureTargets(graph, kind)) {
      targets.push_back(absl::StrCat("'", target, "'"));
    }
  }
  if (targets.empty()) return absl::OkStatus();
  constexpr size_t kShown = 4;
  return InvalidArgument("forward() updates ", JoinSome(targets, kShown, ", "), " in place, which ",
                         "is not supported; export after model.eval(), or take the update out");
}

}  // namespace pipeshard::onnx
