// Changes of layout. As a function of the whole value, each is the identity.
#include <array>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

using Kind = Resharding::Kind;

Strided Seen(Emitter& emitter, const Strided& source, const Shape& shape) {
  const std::optional<Strided> view = source.Reshaped(shape);
  return view ? *view : emitter.Dense(source, shape);
}

// A collective takes each rank's part in one piece, so the factor goes first.
Strided FactorFirst(Emitter& emitter, const Shape& around) {
  return emitter.Dense(Seen(emitter, emitter.Operand(0), around).Transposed({1, 0, 2}),
                       {around[1], around[0] * around[2]});
}

class ReshardOp : public GradientOp<Resharding> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override {
    constexpr std::array kNames = {"all_reduce", "all_gather", "reduce_scatter", "take_tile"};
    return absl::StrCat(kNames[static_cast<int>(attributes().kind)],
                        attributes().takes_max ? "_max(" : "(", attributes().axes, ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern(types.results[0].shape.size(), '_');
    return FactorRule::FromPatterns(types, {pattern}, {pattern});
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    results[0] = *operands[0];
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    if (attributes().kind == Kind::kAllReduce) {
      const Shape flat = {NumElements(emitter.result_shape(0)), 1};
      const Strided input = emitter.DenseOperand(0, flat);
      emitter.Emit(Collective(proto::Collective::ALL_REDUCE, flat[0]), {input},
                   {emitter.Result(0, flat)});
      return;
    }
    const Shape from = emitter.OperandAround(0, attributes().factor);
    const Shape to = emitter.ResultAround(0, attributes().factor);
    if (attributes().kind != Kind::kTakeTile) return LowerExchange(emitter, from, to);
    proto::Kernel kernel;
    SetTiles(from[1], *kernel.mutable_take_tile()->mutable_tiles());
    const Strided input = Seen(emitter, emitter.Operand(0), from);
    emitter.Emit(kernel, {input}, {emitter.Result(0, to)});
  }

 private:
  void SetTiles(int64_t size, proto::Tiles& tiles) const {
    tiles.set_axes(attributes().axes);
    tiles.set_size(size);
  }

  proto::Kernel Collective(proto::Collective::Kind kind, int64_t size) const {
    proto::Kernel kernel;
    kernel.mutable_collective()->set_kind(kind);
    kernel.mutable_collective()->set_joins_previous(attributes().joins_previous);
    kernel.mutable_collective()->set_takes_max(attributes().takes_max);
    SetTiles(size, *kernel.mutable_collective()->mutable_tiles());
    return kernel;
  }

  void LowerExchange(Emitter& emitter, const Shape& from, const Shape& to) const {
    const proto::Kernel kernel = attributes().kind == Kind::kAllGather
                                     ? Collective(proto::Collective::ALL_GATHER, to[1])
                                     : Collective(proto::Collective::REDUCE_SCATTER, from[1]);
    const Strided input = FactorFirst(emitter, from);
    const Shape packed = {to[1], to[0] * to[2]};
    if (to[0] == 1) return emitter.Emit(kernel, {input}, {emitter.Result(0, packed)});
    const Strided output = emitter.Allocate({input.dtype, {to[1], to[0], to[2]}});
    emitter.Emit(kernel, {input}, {output.Reshaped(packed).value()});
    emitter.SetResult(0, emitter.Dense(output.Transposed({1, 0, 2}), emitter.result_shape(0)));
  }
};

}  // namespace

std::shared_ptr<const Op> ReshardOpOf(const Resharding& step) {
  return std::make_shared<ReshardOp>(step);
}

}  // namespace pipeshard
