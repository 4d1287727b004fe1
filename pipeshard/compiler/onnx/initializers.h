// Sorts a model's initializers into weights, buffers and constants.
#pragma once

#include <map>
#include <string>

#include "pipeshard/compiler/module.h"
#include "pipeshard/compiler/onnx/reader.h"

namespace pipeshard::onnx {

// What a tensor was in PyTorch, such as "PARAMETER" or "BUFFER"; empty if the file does not say.
absl::string_view KindOf(const ValueInfoProto& info);

// Adds a value for each initializer.
absl::StatusOr<std::map<std::string, Value>> AddInitializers(const ModelFile& file, Module& module);

}  // namespace pipeshard::onnx
