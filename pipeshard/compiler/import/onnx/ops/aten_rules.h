#pragma once

#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {

// Some of PyTorch's calls are exported as ONNX ops with another value or gradient. Given what the
// node means in ONNX, this gives what it means as part of its call, or refuses it.
Translated ObeyAtenCall(OnnxNode& node, Value plain);

}  // namespace pipeshard::onnx
