#include "pipeshard/compiler/gpt.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/status.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/model_settings.h"
#include "pipeshard/compiler/ops.h"

namespace pipeshard {
namespace {

constexpr double kDeviation = 0.02;

ModelSettings SettingsOf(GptConfig& config) {
  return {"gpt",
          {{"layers", &config.layers, 1 << 10},
           {"hidden", &config.hidden, 1 << 17},
           {"heads", &config.heads, 1 << 12},
           {"seq", &config.seq, 1 << 20},
           {"vocab", &config.vocab, 1 << 22}}};
}

absl::Status Validate(GptConfig config) {
  RETURN_IF_ERROR(SettingsOf(config).CheckRanges());
  if (config.hidden % config.heads != 0) {
    return InvalidArgument("gpt: heads=", config.heads, " must divide hidden=", config.hidden);
  }
  return absl::OkStatus();
}

// Weights have the names and layouts of Hugging Face's GPT2LMHeadModel.
class GptBuilder {
 public:
  explicit GptBuilder(const GptConfig& config) : config_(config) {}

  Graph Build(const Shape& shape) {
    const Value ids = graph_.Input("input_ids", {DType::kInt64, shape});
    const Value tokens = Matrix("transformer.wte", config_.vocab, config_.hidden, kDeviation);
    Value x = Embedding(tokens, ids);
    const Value positions = Matrix("transformer.wpe", config_.seq, config_.hidden, kDeviation);
    x = x + Slice(positions, 0, 0, shape[1]);
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string block = absl::StrCat("transformer.h.", layer);
      x = x + SelfAttention(block + ".attn", Norm(block + ".ln_1", x));
      x = x + FeedForward(block + ".mlp", Norm(block + ".ln_2", x));
    }
    x = Norm("transformer.ln_f", x);
    ModuleOf(graph_).set_origin({"lm_head"});
    graph_.Output("logits", Linear(x, tokens));
    return graph_;
  }

 private:
  Value Matrix(const std::string& name, int64_t rows, int64_t columns, double deviation) {
    return graph_.Weight(name + ".weight", {rows, columns}, {.deviation = deviation});
  }

  Value Dense(const std::string& name, Value x, int64_t width, double deviation) {
    const Value product = MatMul(x, Matrix(name, x.dim(-1), width, deviation));
    return product + graph_.Weight(name + ".bias", {width}, {});
  }

  // What is added to the residual stream starts smaller in a deeper model.
  Value Projection(const std::string& name, Value x) {
    const double residuals = 2 * static_cast<double>(config_.layers);
    return Dense(name + ".c_proj", x, config_.hidden, kDeviation / std::sqrt(residuals));
  }

  Value Norm(const std::string& name, Value x) {
    const Value scale = graph_.Weight(name + ".weight", {config_.hidden}, {.mean = 1});
    return LayerNorm(x, scale, graph_.Weight(name + ".bias", {config_.hidden}, {}));
  }

  Value SelfAttention(const std::string& name, Value x) {
    const int64_t hidden = config_.hidden;
    const Value fused = Dense(name + ".c_attn", x, 3 * hidden, kDeviation);
    std::vector<Value> parts;
    for (int64_t begin = 0; begin < 3 * hidden; begin += hidden) {
      parts.push_back(SplitHeads(Slice(fused, -1, begin, begin + hidden), config_.heads));
    }
    ModuleOf(graph_).set_origin({name});
    const Value mixed = Attention(parts[0], parts[1], parts[2], {.causal = true});
    return Projection(name, JoinHeads(mixed));
  }

  Value FeedForward(const std::string& name, Value x) {
    return Projection(name, GeluTanh(Dense(name + ".c_fc", x, 4 * config_.hidden, kDeviation)));
  }

  GptConfig config_;
  Graph graph_;
};

absl::StatusOr<Graph> BuildForShape(const GptConfig& config, const Shape& shape) {
  if (shape[0] < 1) return InvalidArgument("gpt: the batch must be at least 1, not ", shape[0]);
  if (shape[1] > config.seq) {
    return InvalidArgument("gpt: a row has at most seq=", config.seq, " tokens, not ", shape[1]);
  }
  const int64_t widest = std::max(4 * config.hidden, config.vocab);
  RETURN_IF_ERROR(At("gpt: the batch is too large", CheckShape({shape[0], shape[1], widest})));
  Graph graph = GptBuilder(config).Build(shape);
  RETURN_IF_ERROR(graph.status());
  return graph;
}

}  // namespace

absl::StatusOr<GptConfig> ParseGptConfig(absl::string_view text) {
  GptConfig config;
  RETURN_IF_ERROR(SettingsOf(config).Parse(text));
  RETURN_IF_ERROR(Validate(config));
  return config;
}

absl::StatusOr<Graph> BuildGpt(const GptConfig& config, int64_t batch) {
  RETURN_IF_ERROR(Validate(config));
  ASSIGN_OR_RETURN(Graph graph, BuildForShape(config, {batch, config.seq}));
  graph.ForOtherShapes([config](const std::map<std::string, Shape>& shapes) {
    return BuildForShape(config, shapes.at("input_ids"));
  });
  GptConfig own = config;
  ModuleOf(graph).tables().model_facts = SettingsOf(own).Facts();
  return graph;
}

}  // namespace pipeshard
