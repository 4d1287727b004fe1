// Devices compute in float32 and int64, so a cast to a narrower type only rounds or wraps.
#include "pipeshard/compiler/import/onnx/file/tensors.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"

namespace pipeshard::onnx {
namespace {

// A model whose weights have 16 bits means its float32 self, so their type does not round.
Value RoundUnlessStored(const OnnxNode& node, Value x, DType dtype) {
  return node.scope().weight_types.contains(dtype) ? x : RoundTo(x, dtype);
}

// Arithmetic between two casts is float32, so its result is rounded as it leaves the narrow type.
Translated CastInput(OnnxNode& node, DType to) {
  node.Ignore("saturate");  // These two concern only 8-bit floats.
  node.Ignore("round_mode");
  node.Declare(to);
  const DType from = node.DeclaredType(0);
  if (from == to) return node.Input(0);
  const Value x = Cast(RoundUnlessStored(node, node.Input(0), from), to);
  if (IsFloat(to)) return RoundUnlessStored(node, x, to);
  return from == DType::kBool ? x : WrapTo(x, to);
}

Translated TranslateCast(OnnxNode& node) {
  ASSIGN_OR_RETURN(const DType dtype, DTypeOf(node.Int("to", 0)));
  return CastInput(node, dtype);
}

}  // namespace

OpTable CastOps() {
  return {
      {"Cast", {1, 1, TranslateCast}},
      {"CastLike", {2, 2, [](OnnxNode& node) { return CastInput(node, node.DeclaredType(1)); }}},
  };
}

}  // namespace pipeshard::onnx
