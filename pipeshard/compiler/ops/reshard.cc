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

// A tile as [split, gathered, outer, middle, inner]: the two factors of an all-to-all, and what
// lies before, between and after them.
class FactorPair {
 public:
  // The operand, around each factor. All sizes but that of its own tile are alike in a group.
  FactorPair(const Resharding& change, const Shape& around_split, const Shape& around_gathered)
      : is_split_outer_(std::pair(change.factor.dim, -change.factor.inner) <
                        std::pair(change.gathered.dim, -change.gathered.inner)) {
    const int64_t split = around_split[1];
    const int64_t outer = is_split_outer_ ? around_split[0] : around_gathered[0];
    const int64_t inner = is_split_outer_ ? around_gathered[2] : around_split[2];
    const int64_t middle = is_split_outer_
                               ? around_gathered[0] / std::max<int64_t>(outer * split, 1)
                               : around_gathered[2] / std::max<int64_t>(split * inner, 1);
    rest_ = {outer, middle, inner};
  }

  Shape Packed(int64_t first, int64_t second) const {
    return {first, second, rest_[0], rest_[1], rest_[2]};
  }
  Shape Flat(int64_t first, int64_t second) const { return {first, second, NumElements(rest_)}; }

  Strided Of(Emitter& emitter, const Strided& tile, int64_t split, int64_t gathered) const {
    const auto [first, second] =
        is_split_outer_ ? std::pair(split, gathered) : std::pair(gathered, split);
    return Seen(emitter, tile, {rest_[0], first, rest_[1], second, rest_[2]})
        .Transposed({is_split_outer_ ? 1 : 3, is_split_outer_ ? 3 : 1, 0, 2, 4});
  }

 private:
  bool is_split_outer_;
  Shape rest_;
};

class ReshardOp : public GradientOp<Resharding> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override {
    constexpr std::array kNames = {"all_reduce", "all_gather", "reduce_scatter", "take_tile",
                                   "all_to_all"};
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
    if (attributes().kind == Kind::kAllToAll) return LowerAllToAll(emitter);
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
    kernel.mutable_collective()->set_runs_beside(attributes().runs_beside);
    kernel.mutable_collective()->set_takes_max(attributes().takes_max);
    SetTiles(size, *kernel.mutable_collective()->mutable_tiles());
    return kernel;
  }

  void LowerAllToAll(Emitter& emitter) const {
    const Resharding& change = attributes();
    const Shape around_split = emitter.OperandAround(0, change.factor);
    const Shape around_gathered = emitter.OperandAround(0, change.gathered);
    const FactorPair pair(change, around_split, around_gathered);
    const int64_t size = around_split[1];
    const int64_t held = around_gathered[1];
    const int64_t tile = emitter.ResultAround(0, change.factor)[1];
    const int64_t gathered = emitter.ResultAround(0, change.gathered)[1];
    proto::Kernel kernel = Collective(proto::Collective::ALL_TO_ALL, size);
    kernel.mutable_collective()->set_gathered(gathered);
    const Strided input =
        emitter.Dense(pair.Of(emitter, emitter.Operand(0), size, held), pair.Flat(size, held));
    const Strided output = emitter.Allocate({input.dtype, pair.Flat(gathered, tile)});
    emitter.Emit(kernel, {input}, {output});
    const Strided result = emitter.Result(0, emitter.result_shape(0));
    if (NumElements(result.shape) == 0) return;
    // The ranks' parts have at most two sizes, the larger first.
    const Strided target = pair.Of(emitter, result, tile, gathered);
    const int64_t larger = gathered % change.ranks;
    int64_t begin = 0;
    for (const auto& [ranks, each] : {std::pair(larger, gathered / change.ranks + 1),
                                      std::pair(change.ranks - larger, gathered / change.ranks)}) {
      const int64_t end = begin + ranks * each;
      if (end == begin) continue;
      Shape parts = pair.Packed(tile, each);
      parts.insert(parts.begin(), ranks);
      Shape placed = parts;
      std::swap(placed[0], placed[1]);
      emitter.Copy(
          output.Sliced(0, begin, end).Reshaped(parts).value(),
          target.Sliced(1, begin, end).Reshaped(placed).value().Transposed({1, 0, 2, 3, 4, 5}));
      begin = end;
    }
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
