// Sorts a model's initializers into weights, buffers and constants.
#pragma once

#include "pipeshard/compiler/import/onnx/file/reader.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {

// What a tensor was in PyTorch, such as "PARAMETER" or "BUFFER"; empty if the file does not say.
absl::string_view KindOf(const ValueInfoProto& info);

// Binds each initializer, and notes the types of the weights. Some exporters write all weights as
// Constant nodes: in a file without others, it binds the outputs of those too.
absl::Status AddInitializers(const ModelFile& file, Scope& scope);

}  // namespace pipeshard::onnx
