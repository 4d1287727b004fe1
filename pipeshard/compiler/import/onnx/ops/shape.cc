// Constants, shapes, and ops that rearrange elements without looking at them.
#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/file/tensors.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {
namespace {

Value Integers(Module& module, const std::vector<int64_t>& values) {
  return ConstantOf(module, Tensor::Integers({std::ssize(values)}, values));
}

Translated TensorAttribute(OnnxNode& node, const AttributeProto& attribute) {
  ASSIGN_OR_RETURN(const Tensor tensor, ReadTensor(attribute.t()));
  node.Declare(tensor.dtype());
  return ConstantOf(node.module(), tensor);
}

Translated TranslateConstant(OnnxNode& node) {
  Module& module = node.module();
  if (const auto* value = node.Attribute("value")) return TensorAttribute(node, *value);
  if (const auto* value = node.Attribute("value_float")) {
    return Scalar(module, DType::kFloat32, value->f());
  }
  if (const auto* value = node.Attribute("value_int")) {
    return Scalar(module, DType::kInt64, static_cast<double>(value->i()));
  }
  if (const auto* list = node.Attribute("value_ints")) {
    return Integers(module, {list->ints().begin(), list->ints().end()});
  }
  if (const auto* list = node.Attribute("value_floats")) {
    const std::vector<float> floats(list->floats().begin(), list->floats().end());
    return ConstantOf(module, Tensor::Floats({std::ssize(floats)}, floats));
  }
  return InvalidArgument("only dense constants of numbers are supported");
}

Translated TranslateConstantOfShape(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Shape shape, node.KnownInts(0));
  const AttributeProto* attribute = node.Attribute("value");
  if (attribute == nullptr) return Zeros(node.module(), {DType::kFloat32, shape});
  ASSIGN_OR_RETURN(const Value value, TensorAttribute(node, *attribute));
  return Broadcast(Reshape(value, {}), shape);
}

Translated TranslateRange(OnnxNode& node) {
  ASSIGN_OR_RETURN(const double start, node.KnownScalar(0, 0));
  ASSIGN_OR_RETURN(const double limit, node.KnownScalar(1, 0));
  ASSIGN_OR_RETURN(const double step, node.KnownScalar(2, 1));
  if (step == 0) return InvalidArgument("its step is 0");
  const int64_t count = std::max<int64_t>(SaturateToInt64(std::ceil((limit - start) / step)), 0);
  return Cast(Iota(node.module(), {count}), node.Input(0).dtype()) * step + start;
}

Translated TranslateShape(OnnxNode& node) {
  const Value x = node.Input(0);
  const auto bound = [&](const char* name, int absent) {
    const int64_t given = node.Int(name, absent);
    return static_cast<int>(std::clamp<int64_t>(given < 0 ? given + x.rank() : given, 0, x.rank()));
  };
  node.Declare(DType::kInt64);
  return Integers(node.module(), Dims(x, bound("start", 0), bound("end", x.rank())));
}

Translated TranslateSize(OnnxNode& node) {
  const auto size = static_cast<double>(NumElements(node.Input(0).shape()));
  node.Declare(DType::kInt64);
  return Scalar(node.module(), DType::kInt64, size);
}

Translated TranslateReshape(OnnxNode& node) {
  ASSIGN_OR_RETURN(Shape shape, node.KnownInts(1));
  const bool zero_copies = node.Int("allowzero", 0) == 0;
  for (int axis = 0; axis < std::ssize(shape) && zero_copies; ++axis) {
    if (shape[axis] == 0) shape[axis] = node.Input(0).dim(axis);
  }
  return Reshape(node.Input(0), shape);
}

Translated TranslateFlatten(OnnxNode& node) {
  const Value x = node.Input(0);
  int axis = x.rank();
  if (node.Int("axis", 1) != x.rank()) {
    ASSIGN_OR_RETURN(axis, node.Axis(1));
  }
  return Reshape(x, {SizeOfDims(x, 0, axis), SizeOfDims(x, axis, x.rank())});
}

Translated TranslateSqueeze(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const std::vector<int64_t> given, node.KnownInts(1, "axes"));
  ASSIGN_OR_RETURN(const std::vector<int> axes, CheckAxes(given, x.rank()));
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    // PyTorch leaves a longer axis alone, where ONNX refuses it.
    const bool may_drop = x.dim(axis) == 1 || !(axes.empty() || node.call().name() == "squeeze");
    const bool dropped = may_drop && (axes.empty() || std::ranges::count(axes, axis) > 0);
    if (!dropped) shape.push_back(x.dim(axis));
  }
  return Reshape(x, shape);
}

Translated TranslateUnsqueeze(OnnxNode& node) {
  Shape shape = node.Input(0).shape();
  ASSIGN_OR_RETURN(const std::vector<int64_t> given, node.KnownInts(1, "axes"));
  ASSIGN_OR_RETURN(std::vector<int> axes,
                   CheckAxes(given, static_cast<int>(shape.size() + given.size())));
  std::ranges::sort(axes);
  for (int axis : axes) shape.insert(shape.begin() + axis, 1);
  return Reshape(node.Input(0), shape);
}

Translated TranslateTranspose(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const std::vector<int64_t> given, node.KnownInts(1, "perm"));
  ASSIGN_OR_RETURN(std::vector<int> permutation, CheckAxes(given, x.rank()));
  if (permutation.empty()) {
    permutation = Axes(x.rank());
    std::ranges::reverse(permutation);
  }
  return Transpose(x, permutation);
}

Translated TranslateExpand(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Shape shape, node.KnownInts(1));
  return Broadcast(node.Input(0), BroadcastShapes(node.Input(0).shape(), shape).value_or(shape));
}

Translated TranslateTile(OnnxNode& node) {
  Value x = node.Input(0);
  ASSIGN_OR_RETURN(const Shape repeats, node.KnownInts(1));
  if (std::ssize(repeats) != x.rank()) return InvalidArgument("it needs a count for each axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x.shape();
    shape.insert(shape.begin() + axis, 1);
    x = Reshape(x, shape);
    shape[axis] = repeats[axis];
    x = Broadcast(x, shape);
    shape.erase(shape.begin() + axis);
    shape[axis] = SizeOfDims(x, axis, axis + 2);
    x = Reshape(x, shape);
  }
  return x;
}

Translated TranslateConcat(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  return Concat(node.Inputs(), axis);
}

Translated TranslateEyeLike(OnnxNode& node) {
  const Value x = node.Input(0);
  if (x.rank() != 2) return InvalidArgument("it takes a matrix");
  DType dtype = node.DeclaredType(0);
  if (const AttributeProto* given = node.Attribute("dtype")) {
    ASSIGN_OR_RETURN(dtype, DTypeOf(given->i()));
  }
  node.Declare(dtype);
  const Value diagonals =
      Positions(node.module(), x.dim(1), 1, 2) - Positions(node.module(), x.dim(0), 0, 2);
  return Cast(Equal(diagonals, ScalarLike(diagonals, static_cast<double>(node.Int("k", 0)))),
              dtype);
}

Translated TranslateTrilu(OnnxNode& node) {
  const Value x = node.Input(0);
  if (x.rank() < 2) return InvalidArgument("it takes matrices");
  ASSIGN_OR_RETURN(const double offset, node.KnownScalar(1, 0));
  const auto reach = static_cast<double>(x.dim(-2) + x.dim(-1));
  const Value diagonal =
      Positions(node.module(), x.dim(-2), 0, 2) + std::clamp(offset, -reach, reach);
  const Value column = Positions(node.module(), x.dim(-1), 1, 2);
  const bool upper = node.Int("upper", 1) != 0;
  const Value kept = upper ? LessEqual(diagonal, column) : LessEqual(column, diagonal);
  return Select(kept, x, ScalarLike(x, 0));
}

}  // namespace

OpTable ShapeOps() {
  return {
      {"Constant", {0, 0, TranslateConstant}},
      {"ConstantOfShape", {1, 1, TranslateConstantOfShape}},
      {"Range", {3, 3, TranslateRange, 0}},
      {"Shape", {1, 1, TranslateShape}},
      {"Size", {1, 1, TranslateSize}},
      {"Reshape", {2, 2, TranslateReshape}},
      {"Flatten", {1, 1, TranslateFlatten}},
      {"Squeeze", {1, 2, TranslateSqueeze}},
      {"Unsqueeze", {1, 2, TranslateUnsqueeze}},
      {"Transpose", {1, 1, TranslateTranspose}},
      {"Expand", {2, 2, TranslateExpand}},
      {"Tile", {2, 2, TranslateTile}},
      {"Concat", {1, kAnyNumber, TranslateConcat}},
      {"EyeLike", {1, 1, TranslateEyeLike}},
      {"Trilu", {1, 2, TranslateTrilu}},
  };
}

}  // namespace pipeshard::onnx
