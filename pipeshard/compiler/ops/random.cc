// Random values. Each depends only on a key and on its element's position in the whole tensor, so
// every layout, and every recomputation, draws the same ones.
#include "pipeshard/compiler/ops/random.h"

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Each element's row-major position, as a sum over the dimensions, so that a device computes only
// its own tile.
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

Value KeyOf(Module& module, const std::string& name) {
  // 48 bits, so that the reference's doubles hold the sum with any 32-bit seed exactly.
  return AddSetting(module, kSeedSetting, DType::kInt64) +
         static_cast<double>(Fingerprint(name) >> 16);
}

Value Noise(proto::Function function, Module& module, const Shape& shape) {
  const Value own_key = KeyOf(module, absl::StrCat("dropout ", module.tables().dropouts++));
  const Value key = own_key + AddSetting(module, kStepSetting, DType::kInt64) * 0x1p32;
  return Pointwise(function, {key, FlatPositions(module, shape)}, DType::kFloat32);
}

}  // namespace

Value UniformNoise(Module& module, const Shape& shape) {
  return Noise(proto::FN_RANDOM_UNIFORM, module, shape);
}

Value NormalNoise(Module& module, const Shape& shape) {
  return Noise(proto::FN_RANDOM_NORMAL, module, shape);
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
  if (rate == 0) return x;
  Module& module = Module::Of(x);
  const Value chance = UniformNoise(module, x.shape());
  const Value dropped = AddSetting(module, kTrainingSetting, DType::kFloat32) * rate;
  const Value one = ScalarLike(x, 1);
  return Select(Less(chance, dropped), ScalarLike(x, 0), x * (one / (one - dropped)));
}

}  // namespace pipeshard
