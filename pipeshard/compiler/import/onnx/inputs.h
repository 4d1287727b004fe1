// The model's inputs, with a size for each dynamic dimension.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/onnx.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

struct BoundInput {
  std::string name;
  TensorType type;  // As the file declares it.
};

// The inputs that have no initializer.
absl::StatusOr<std::vector<BoundInput>> BindInputs(const GraphProto& graph,
                                                   const OnnxOptions& options);

}  // namespace pipeshard::onnx
