#include "pipeshard/compiler/llama.h"

#include <cmath>

#include "pipeshard/base/status.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/model_settings.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

ModelSettings SettingsOf(LlamaConfig& config) {
  return {"llama",
          {{"layers", &config.layers, 1 << 10},
           {"hidden", &config.hidden, 1 << 17},
           {"heads", &config.heads, 1 << 12},
           {"kv_heads", &config.kv_heads, 1 << 12, 0},
           {"ffn", &config.ffn, 1 << 19, 0},
           {"seq", &config.seq, 1 << 20},
           {"vocab", &config.vocab, 1 << 22},
           {"mask", &config.mask, 1, 0},
           {"experts", &config.experts, 1 << 12, 0},
           {"top_k", &config.top_k, 1 << 12}}};
}

absl::StatusOr<LlamaConfig> Resolved(LlamaConfig config) {
  RETURN_IF_ERROR(SettingsOf(config).CheckRanges());
  if (config.kv_heads == 0) config.kv_heads = config.heads;
  if (config.ffn == 0) config.ffn = config.hidden * 7 / 2;
  if (config.hidden % (2 * config.heads) != 0) {
    return InvalidArgument("llama: heads=", config.heads, " must divide hidden=", config.hidden,
                           " into an even width");
  }
  if (config.heads % config.kv_heads != 0)
    return InvalidArgument("llama: kv_heads=", config.kv_heads,
                           " must divide heads=", config.heads);
  if (config.experts > 0 && config.top_k > config.experts)
    return InvalidArgument("llama: top_k=", config.top_k, " exceeds experts=", config.experts);
  return config;
}

class LlamaBuilder {
 public:
  explicit LlamaBuilder(const LlamaConfig& config) : config_(config) {}

  Graph Build(const Shape& shape) {
    const Value ids = graph_.Input("input_ids", {DType::kInt64, shape});
    if (config_.mask != 0) {
      const Value mask = graph_.Input("attention_mask", {DType::kInt64, shape});
      mask_ = Reshape(Cast(mask, DType::kBool), {shape[0], 1, 1, shape[1]});
    }
    AddAngles(shape[1]);
    Value x = Embedding(Matrix("model.embed_tokens", config_.vocab, config_.hidden), ids);
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string block = absl::StrCat("model.layers.", layer);
      x = x + SelfAttention(block + ".self_attn", Norm(block + ".input_layernorm", x));
      x = x + FeedForward(block + ".mlp", Norm(block + ".post_attention_layernorm", x));
    }
    graph_.Output("logits", Dense("lm_head", Norm("model.norm", x), config_.vocab));
    return graph_;
  }

 private:
  int64_t width() const { return config_.hidden / config_.heads; }

  Value Matrix(const std::string& name, int64_t rows, int64_t columns) {
    return graph_.Weight(name + ".weight", {rows, columns}, {.deviation = 0.02});
  }

  Value Dense(const std::string& name, Value x, int64_t features) {
    return Linear(x, Matrix(name, features, x.dim(-1)));
  }

  Value Norm(const std::string& name, Value x) {
    return RmsNorm(x, graph_.Weight(name + ".weight", {config_.hidden}, {.mean = 1}));
  }

  void AddAngles(int64_t length) {
    constexpr double kBase = 10000;
    Array frequencies(TensorType{DType::kFloat32, {width()}});
    for (int64_t i = 0; i < width(); ++i)
      frequencies[i] =
          std::pow(kBase, -static_cast<double>(2 * i % width()) / static_cast<double>(width()));
    Module& module = ModuleOf(graph_);
    const Value positions = Cast(Positions(module, length, 0, 2), DType::kFloat32);
    const Value angles = positions * AddConstant(module, std::move(frequencies));
    cosines_ = Cos(angles);
    sines_ = Sin(angles);
  }

  Value Turned(Value x) const {
    const Value second = -Slice(x, -1, width() / 2, width());
    const Value across = Concat({second, Slice(x, -1, 0, width() / 2)}, -1) * sines_;
    return x * cosines_ + across;
  }

  Value SelfAttention(const std::string& name, Value x) {
    const auto project = [&](const char* part, int64_t heads) {
      return SplitHeads(Dense(name + part, x, heads * width()), heads);
    };
    const Value query = Turned(project(".q_proj", config_.heads));
    const Value key = Turned(project(".k_proj", config_.kv_heads));
    const Value value = project(".v_proj", config_.kv_heads);
    ModuleOf(graph_).set_origin({name});
    const Value mixed = Attention(query, key, value, {.causal = true, .mask = mask_});
    return Dense(name + ".o_proj", JoinHeads(mixed), config_.hidden);
  }

  Value Mixture(const std::string& name, Value x) {
    const int64_t ffn = config_.ffn;
    const auto matrices = [&](const char* part, int64_t rows, int64_t columns) {
      return SwapAxes(
          graph_.Weight(name + part, {config_.experts, rows, columns}, {.deviation = 0.02}), 1, 2);
    };
    const Value tokens = Reshape(x, {-1, config_.hidden});
    const auto [shares, experts] =
        SortAlong(Softmax(Dense(name + ".gate", tokens, config_.experts)), 1, config_.top_k,
                  /*descending=*/true);
    const Value weights = Reshape(shares / Sum(shares, {1}), {-1, config_.top_k, 1});
    const Value first = matrices(".experts.gate_up_proj", 2 * ffn, config_.hidden);
    ModuleOf(graph_).set_origin({name + ".experts"});
    const Value both = RoutedProduct(Reshape(tokens, {-1, 1, config_.hidden}), first, experts,
                                     /*sums_slots=*/false);
    const Value gate = Silu(Slice(both, 2, 0, ffn));
    const Value hidden = gate * Slice(both, 2, ffn, 2 * ffn) * weights;
    return Reshape(RoutedProduct(hidden, matrices(".experts.down_proj", config_.hidden, ffn),
                                 experts, /*sums_slots=*/true),
                   x.shape());
  }

  Value FeedForward(const std::string& name, Value x) {
    if (config_.experts > 0) return Mixture(name, x);
    const Value gate = Dense(name + ".gate_proj", x, config_.ffn);
    const Value up = Dense(name + ".up_proj", x, config_.ffn);
    return Dense(name + ".down_proj", Silu(gate) * up, config_.hidden);
  }

  LlamaConfig config_;
  Graph graph_;
  Value mask_;
  Value cosines_;
  Value sines_;
};

absl::StatusOr<Graph> BuildForShape(const LlamaConfig& config, const Shape& shape) {
  if (shape[0] < 1) return InvalidArgument("llama: the batch must be at least 1, not ", shape[0]);
  const int64_t widest = std::max({config.hidden, config.ffn, config.vocab});
  RETURN_IF_ERROR(At("llama: the batch is too large", CheckShape({shape[0], shape[1], widest})));
  Graph graph = LlamaBuilder(config).Build(shape);
  RETURN_IF_ERROR(graph.status());
  return graph;
}

}  // namespace

absl::StatusOr<LlamaConfig> ParseLlamaConfig(absl::string_view text) {
  LlamaConfig config;
  RETURN_IF_ERROR(SettingsOf(config).Parse(text));
  return Resolved(config);
}

absl::StatusOr<Graph> BuildLlama(const LlamaConfig& config, int64_t batch) {
  ASSIGN_OR_RETURN(LlamaConfig own, Resolved(config));
  ASSIGN_OR_RETURN(Graph graph, BuildForShape(own, {batch, own.seq}));
  graph.ForOtherShapes([own](const std::map<std::string, Shape>& shapes) {
    return BuildForShape(own, shapes.at("input_ids"));
  });
  // No weight depends on the length or the mask, so a run may go on with others.
  std::map<std::string, std::string>& facts = ModuleOf(graph).tables().model_facts;
  facts = SettingsOf(own).Facts();
  std::erase_if(facts, [](const auto& fact) {
    return fact.first.ends_with("'seq'") || fact.first.ends_with("'mask'");
  });
  return graph;
}

}  // namespace pipeshard
