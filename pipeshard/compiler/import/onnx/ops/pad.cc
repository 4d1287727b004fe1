// Pad, in all of its modes.
#include <algorithm>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::onnx {
namespace {

Translated TranslatePad(OnnxNode& node) {
  Value x = node.Input(0);
  const std::string mode = node.String("mode", "constant");
  if (mode != "constant" && mode != "reflect" && mode != "edge" && mode != "wrap") {
    return InvalidArgument("the mode '", mode, "' is not supported");
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> pads, node.KnownInts(1));
  ASSIGN_OR_RETURN(const std::vector<int64_t> given, node.KnownInts(3));
  ASSIGN_OR_RETURN(std::vector<int> axes, CheckAxes(given, x.rank()));
  if (axes.empty()) axes = Axes(x.rank());
  if (pads.size() != 2 * axes.size()) return InvalidArgument("it needs two amounts for each axis");
  const Value fill = node.Input(2).valid() ? node.Input(2) : ScalarLike(x, 0);
  for (size_t i = 0; i < axes.size() && x.valid(); ++i) {
    x = PadAxis(x, axes[i], pads[i], pads[axes.size() + i], mode, fill);
  }
  return x;
}

}  // namespace

OpTable PadOps() { return {{"Pad", {2, 4, TranslatePad, 1}}}; }

}  // namespace pipeshard::onnx
