#include "pipeshard/compiler/gpt.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/ops.h"

namespace pipeshard {
namespace {

struct Setting {
  absl::string_view key;
  int64_t GptConfig::*field;
  int64_t limit;
};

constexpr std::array<Setting, 5> kSettings = {{
    {"layers", &GptConfig::layers, 1 << 10},
    {"hidden", &GptConfig::hidden, 1 << 17},
    {"heads", &GptConfig::heads, 1 << 12},
    {"seq", &GptConfig::seq, 1 << 20},
    {"vocab", &GptConfig::vocab, 1 << 22},
}};

constexpr double kDeviation = 0.02;

absl::Status OutOfRange(const Setting& setting, absl::string_view given) {
  return InvalidArgument("gpt: ", setting.key, " must be a whole number from 1 to ", setting.limit,
                         ", not '", given, "'");
}

absl::Status Validate(const GptConfig& config) {
  for (const Setting& setting : kSettings) {
    const int64_t value = config.*setting.field;
    if (value < 1 || value > setting.limit) return OutOfRange(setting, absl::StrCat(value));
  }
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
    graph_.Output("logits", Linear(Norm("transformer.ln_f", x), tokens));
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
  std::set<absl::string_view> seen;
  for (absl::string_view entry : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> pair =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const absl::string_view key = absl::StripAsciiWhitespace(pair.first);
    const auto* setting = std::ranges::find(kSettings, key, &Setting::key);
    if (setting == kSettings.end()) {
      return InvalidArgument("gpt: '", key, "' is not one of layers, hidden, heads, seq and vocab");
    }
    if (!seen.insert(key).second) return InvalidArgument("gpt: ", key, " is given twice");
    if (!absl::SimpleAtoi(pair.second, &(config.*setting->field))) {
      return OutOfRange(*setting, pair.second);
    }
  }
  RETURN_IF_ERROR(Validate(config));
  return config;
}

absl::StatusOr<Graph> BuildGpt(const GptConfig& config, int64_t batch) {
  RETURN_IF_ERROR(Validate(config));
  ASSIGN_OR_RETURN(Graph graph, BuildForShape(config, {batch, config.seq}));
  graph.ForOtherShapes([config](const std::map<std::string, Shape>& shapes) {
    return BuildForShape(config, shapes.at("input_ids"));
  });
  for (const Setting& setting : kSettings) {
    ModuleOf(graph).tables().model_facts[absl::StrCat("the model's '", setting.key, "'")] =
        absl::StrCat(config.*setting.field);
  }
  return graph;
}

}  // namespace pipeshard
