// Pad, in all of its modes.
#include <algorithm>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"

namespace pipeshard::onnx {
namespace {

// The index inside an axis of this size that a position outside it copies.
Value SourceOf(Value position, int64_t size, const std::string& mode) {
  const Value last = ScalarLike(position, static_cast<double>(size - 1));
  if (mode == "wrap") return Modulo(position, last + 1);
  if (mode == "edge" || size == 1) return Minimum(Maximum(position, ScalarLike(last, 0)), last);
  const Value phase = Modulo(position, last * 2);
  return Minimum(phase, last * 2 - phase);
}

// What lies at `count` positions along the axis, from `first` on.
Value Border(Value x, int axis, int64_t first, int64_t count, const std::string& mode, Value fill) {
  Shape shape = x.shape();
  shape[axis] = std::max<int64_t>(count, 0);
  if (mode == "constant" || count <= 0) return Broadcast(fill, shape);
  if (x.dim(axis) == 0) return Module::Of(fill).Fail("an empty axis has nothing to pad with");
  const Value positions = Iota(Module::Of(fill), {count}) + static_cast<double>(first);
  return Take(x, SourceOf(positions, x.dim(axis), mode), axis, /*wrap_negative=*/false);
}

// A negative amount cuts elements off.
Value PadAxis(Value x, int axis, int64_t before, int64_t after, const std::string& mode,
              Value fill) {
  const auto cut = [](int64_t amount) { return -std::clamp<int64_t>(amount, -kMaxElements, 0); };
  const Value kept = Slice(x, axis, cut(before), x.dim(axis) - cut(after));
  if (!kept.valid()) return {};
  if (mode == "wrap") x = kept;
  return Concat({Border(x, axis, -std::max<int64_t>(before, 0), before, mode, fill), kept,
                 Border(x, axis, x.dim(axis), after, mode, fill)},
                axis);
}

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
