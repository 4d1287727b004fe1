#pragma once

#include "absl/status/status.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

inline constexpr char kNoRunningStatistics[] =
    "a norm in training mode, which updates its running statistics, is not supported; call eval() "
    "on it before exporting, to use them as they are";

// Refuses a model whose forward pass changes its own state. PyTorch's exporter drops such changes
// from the ops, and only its notes tell of them.
absl::Status CheckNoMutations(const GraphProto& graph);

}  // namespace pipeshard::onnx
