// Sorts a model's initializers into weights, buffers and constants.
#pragma once

#include "pipeshard/compiler/onnx/node.h"
#include "pipeshard/compiler/onnx/reader.h"

namespace pipeshard::onnx {

// What a tensor was in PyTorch, such as "PARAMETER" or "BUFFER"; empty if the file does not say.
absl::string_view KindOf(const ValueInfoProto& info);

// Binds each initializer, and notes the types of the weights. Some exporters write all weights as
// Constant nodes: in a file without others, it binds the outputs of those too.
absl::Status AddInitializers(const ModelFile& file, Scope& scope);

}  // namespace pipeshard::onnx
