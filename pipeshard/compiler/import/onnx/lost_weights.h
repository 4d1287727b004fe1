// Exporters fold, merge and drop weights. The model still computes the same, but trains wrongly.
#pragma once

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

// Sets `tables.trainable` to an error where the loss is certain, and warns where it is likely.
void ReportLostWeights(const GraphProto& graph, ModuleTables& tables);

}  // namespace pipeshard::onnx
