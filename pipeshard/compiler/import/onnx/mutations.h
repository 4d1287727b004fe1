// The buffers that a model's forward pass changes. PyTorch's exporter drops such changes from the
// graph's outputs, and only its notes tell of them.
#pragma once

#include "absl/status/status.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {

// The names of the new values, which no output may need.
std::vector<std::string> MutatedValues(const GraphProto& graph);

// Call it once the nodes are translated. It refuses a change that the file does not show.
absl::Status AddMutations(const GraphProto& graph, const Scope& scope);

}  // namespace pipeshard::onnx
