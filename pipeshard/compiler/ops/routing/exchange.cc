// Tokens to their experts and back, by an all-to-all. A token travels once to each device that it
// needs, so no routing needs more room than an all-gather does.
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/cost/link_cost.h"

namespace pipeshard {
namespace {

class ExchangeOp : public GradientOp<TokenExchange> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override {
    return absl::StrCat(attributes().returns ? "return_tokens(" : "send_tokens(", attributes().axis,
                        ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    return FactorRule::FromPatterns(types, {"___", "__"}, {"___"});
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    results[0] = *operands[0];
    return absl::OkStatus();
  }

  // The lists' fill of -1 picks the last row: any to send, and a spare one for what never came.
  void Lower(Emitter& emitter) const override {
    const Lists lists = ListTokens(emitter);
    const auto [going, coming] = attributes().returns ? std::pair(lists.needed, lists.own)
                                                      : std::pair(lists.own, lists.needed);
    const int64_t width = emitter.result_shape(0)[1] * emitter.result_shape(0)[2];
    const Strided rows = emitter.DenseOperand(0, {1, emitter.operand_shape(0)[0], width});
    const Strided sent = emitter.Allocate({rows.dtype, {1, going.shape[1], width}});
    const Strided received = emitter.Allocate({rows.dtype, {1, coming.shape[1], width}});
    proto::Kernel pack;
    pack.mutable_gather()->set_wrap_negative(true);
    emitter.Emit(pack, {rows, going}, {sent});
    emitter.Emit(AllToAll(lists.needed.shape[1], emitter.operand_shape(1)[1]),
                 {sent.Reshaped({going.shape[1], width}).value(), lists.counts},
                 {received.Reshaped({coming.shape[1], width}).value()});
    const int64_t tokens = emitter.result_shape(0)[0];
    const Strided sums = emitter.Allocate({DType::kFloat32, {1, tokens + 1, width}});
    proto::Kernel unpack;
    unpack.mutable_scatter_add()->set_wrap_negative(true);
    emitter.Emit(unpack, {received, coming}, {sums});
    emitter.Copy(sums.Sliced(1, 0, tokens), emitter.Result(0, {1, tokens, width}));
  }

 private:
  struct Lists {
    Strided own;
    Strided needed;
    Strided counts;
  };

  void SetTiles(int64_t size, proto::Tiles& tiles) const {
    tiles.set_axes(OnlyAxis(attributes().axis));
    tiles.set_size(size);
  }

  Lists ListTokens(Emitter& emitter) const {
    const TokenExchange& exchange = attributes();
    const int64_t k = emitter.operand_shape(1)[1];
    Shape all = emitter.OperandAround(1, exchange.tokens);
    all[2] /= k;
    const int64_t tile = (exchange.returns ? emitter.ResultAround(0, exchange.tokens)
                                           : emitter.OperandAround(0, exchange.tokens))[1];
    const Strided own = emitter.Allocate(
        {DType::kInt64, {all[0], tile, all[2], std::min<int64_t>(k, exchange.ranks)}});
    const Strided needed = emitter.Allocate({DType::kInt64, all});
    const Strided counts = emitter.Allocate({DType::kInt64, {2, exchange.ranks}});
    proto::Kernel kernel;
    SetTiles(all[1], *kernel.mutable_list_tokens()->mutable_tokens());
    kernel.mutable_list_tokens()->set_experts(exchange.experts);
    emitter.Emit(kernel, {emitter.DenseOperand(1, {all[0], all[1], all[2], k})},
                 {own, needed, counts});
    const auto flat = [](const Strided& list) {
      return list.Reshaped({1, NumElements(list.shape)}).value();
    };
    return {flat(own), flat(needed), counts};
  }

  proto::Kernel AllToAll(int64_t tokens, int64_t k) const {
    proto::Kernel kernel;
    proto::Collective& collective = *kernel.mutable_collective();
    collective.set_kind(proto::Collective::COUNTED_ALL_TO_ALL);
    collective.set_returns(attributes().returns);
    collective.set_needed_share(static_cast<float>(NeededShare(k, attributes().ranks)));
    SetTiles(tokens, *collective.mutable_tiles());
    return kernel;
  }
};

}  // namespace

std::shared_ptr<const Op> ExchangeOpOf(const TokenExchange& exchange) {
  return std::make_shared<ExchangeOp>(exchange);
}

}  // namespace pipeshard
