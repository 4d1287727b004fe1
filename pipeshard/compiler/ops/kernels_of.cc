#include "pipeshard/compiler/ops/kernels_of.h"

#include <utility>

namespace pipeshard {
namespace {

Shape ShapeAround(const Shape& shape, const DimFactor& factor) {
  return Layout().TileAround(shape, factor, {}, {});
}

class KernelCollector final : public Emitter {
 public:
  KernelCollector(const OpTypes& types, bool accumulates)
      : types_(types), accumulates_(accumulates), slots_(static_cast<int>(types.operands.size())) {}

  std::vector<proto::Kernel> Finish() && { return std::move(kernels_); }

 private:
  const OpTypes& types() const override { return types_; }
  Strided Operand(int index) override { return Strided::Dense(types_.operands[index], index); }
  std::optional<proto::Tiles> OperandTiles(int /*index*/, int /*dim*/) const override { return {}; }
  std::optional<proto::Tiles> ResultTiles(int /*index*/, int /*dim*/) const override { return {}; }
  Shape OperandAround(int index, const DimFactor& factor) const override {
    return ShapeAround(operand_shape(index), factor);
  }
  Shape ResultAround(int index, const DimFactor& factor) const override {
    return ShapeAround(result_shape(index), factor);
  }
  Strided Result(int index, const Shape& shape) override {
    return Allocate({types_.results[index].dtype, shape});
  }
  Strided Allocate(const TensorType& type) override { return Strided::Dense(type, slots_++); }
  void SetResult(int /*index*/, const Strided& /*view*/) override {}

  void Copy(const Strided& source, const Strided& target) override {
    proto::Kernel copy;
    copy.mutable_elementwise()->add_results(0);
    Emit(std::move(copy), {source}, {target});
  }

  void Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
            const std::vector<Strided>& outputs) override {
    kernel.set_accumulate(accumulates_ && !kernel.has_elementwise());
    for (const Strided& view : inputs) *kernel.add_inputs() = view.At(SlotId(view.storage), 0);
    for (const Strided& view : outputs) *kernel.add_outputs() = view.At(SlotId(view.storage), 0);
    kernels_.push_back(std::move(kernel));
  }

  const OpTypes& types_;
  const bool accumulates_;
  int slots_;
  std::vector<proto::Kernel> kernels_;
};

}  // namespace

std::vector<proto::Kernel> KernelsOf(const Op& op, const OpTypes& types, bool accumulates) {
  KernelCollector collector(types, accumulates && op.CanAccumulate());
  op.Lower(collector);
  return std::move(collector).Finish();
}

}  // namespace pipeshard
