// Random values. Each depends only on a key and on its element's position in the whole tensor, so
// every layout, and every recomputation, draws the same ones.
#include "pipeshard/compiler/ops/random.h"

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

Value KeyOf(Module& module, const std::string& name) {
  // 48 bits, so that the reference's doubles hold the sum with any 32-bit seed exactly.
  return AddSetting(module, kSeedSetting, DType::kInt64) +
         static_cast<double>(Fingerprint(name) >> 16);
}

Value NextKey(Module& module) {
  const Value own_key = KeyOf(module, absl::StrCat("dropout ", module.tables().dropouts++));
  return own_key + AddSetting(module, kStepSetting, DType::kInt64) * 0x1p32;
}

Value Noise(proto::Function function, Value key, const Shape& shape) {
  if (!key.valid()) return {};
  return Pointwise(function, {key, FlatPositions(Module::Of(key), shape)}, DType::kFloat32);
}

}  // namespace

Value FlatPositions(Module& module, const Shape& shape) {
  const Shape strides = DenseStrides(shape);
  Value positions = Scalar(module, DType::kInt64, 0);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    Shape line(shape.size(), 1);
    line[dim] = shape[dim];
    positions = positions + Iota(module, line) * static_cast<double>(strides[dim]);
  }
  return positions;
}

Value UniformNoise(Module& module, const Shape& shape) {
  return Noise(proto::FN_RANDOM_UNIFORM, NextKey(module), shape);
}

Value NormalNoise(Module& module, const Shape& shape) {
  return Noise(proto::FN_RANDOM_NORMAL, NextKey(module), shape);
}

Value Draw(Module& module, const std::string& name, const Shape& shape, Initializer initializer) {
  const Value mean = Scalar(module, DType::kFloat32, initializer.mean);
  if (initializer.deviation == 0) return Broadcast(mean, shape);
  const Value normal =
      Pointwise(proto::FN_RANDOM_NORMAL, {KeyOf(module, name), FlatPositions(module, shape)},
                DType::kFloat32);
  return normal * initializer.deviation + mean;
}

Value Dropout(Value x, double rate) {
  if (!x.valid()) return {};
  if (x.dtype() != DType::kFloat32 || !(rate >= 0 && rate < 1)) {
    return Refuse("dropout", {x},
                  absl::StrCat("it takes floats, and a rate from 0 up to 1, not ", rate));
  }
  return rate == 0 ? x : DropOut(x, DrawForDropout(Module::Of(x), rate));
}

DropoutDraw DrawForDropout(Module& module, double rate) {
  return {NextKey(module), AddSetting(module, kTrainingSetting, DType::kFloat32) * rate};
}

Value DropOut(Value x, const DropoutDraw& draw) {
  const Value chance = Noise(proto::FN_RANDOM_UNIFORM, draw.key, x.shape());
  const Value one = ScalarLike(x, 1);
  return Select(Less(chance, draw.rate), ScalarLike(x, 0), x * (one / (one - draw.rate)));
}

std::optional<std::pair<Value, DropoutDraw>> MatchDropout(Value dropped) {
  if (!IsFunction(dropped, proto::FN_SELECT)) return std::nullopt;
  const Value drops = OperandOf(dropped, 0);
  const Value scaled = OperandOf(dropped, 2);
  if (!IsFunction(drops, proto::FN_LESS) || !IsFunction(scaled, proto::FN_MUL) ||
      !IsFunction(OperandOf(drops), proto::FN_RANDOM_UNIFORM)) {
    return std::nullopt;
  }
  const DropoutDraw draw = {OperandOf(OperandOf(drops)), OperandOf(drops, 1)};
  if (draw.key.rank() > 0 || draw.rate.rank() > 0 || DropOut(OperandOf(scaled), draw) != dropped)
    return std::nullopt;
  return std::pair(OperandOf(scaled), draw);
}

}  // namespace pipeshard
