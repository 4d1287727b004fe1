// Matrix products, norms and attention.
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/norms.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::onnx {
namespace {

Translated TranslateGemm(OnnxNode& node) {
  if (node.Input(0).rank() != 2 || node.Input(1).rank() != 2) {
    return InvalidArgument("it takes two matrices");
  }
  const auto factor = [&](int index, const char* transposed) {
    return node.Int(transposed, 0) != 0 ? SwapAxes(node.Input(index), 0, 1) : node.Input(index);
  };
  const Value a = factor(0, "transA");
  const Value b = factor(1, "transB");
  const Value product = MatMul(a, b) * node.Float("alpha", 1);
  const double beta = node.Float("beta", 1);
  return node.Input(2).valid() && beta != 0 ? product + node.Input(2) * beta : product;
}

// ONNX normalizes over every axis from the node's on.
Translated Normalize(OnnxNode& node, bool subtract_mean) {
  const Value x = node.Input(0);
  node.Ignore("stash_type");
  const double epsilon = node.Float("epsilon", 1e-5);
  ASSIGN_OR_RETURN(const int axis, node.Axis(-1));
  return subtract_mean ? LayerNormFrom(axis, x, node.Input(1), node.Input(2), epsilon)
                       : RmsNormFrom(axis, x, node.Input(1), epsilon);
}

// Evaluation takes the running statistics, as it takes no dropout. ONNX's running variance is the
// population's, and PyTorch's the unbiased one.
Translated NormalizeByBatch(OnnxNode& node, double share) {
  const Value x = node.Input(0);
  const std::array running = {node.Input(3), node.Input(4)};
  if (!std::ranges::all_of(running, Match<StateSource>) || running[0] == running[1]) {
    return InvalidArgument(
        "in training mode, its running statistics must be initializers of their own");
  }
  const BatchMoments moments(x);
  if (moments.count < 2) return InvalidArgument("it needs more than 1 value for each channel");
  const auto latest = [&](Value state) {
    return EntryOf(state).updated < 0 ? state : node.module().Handle(EntryOf(state).updated);
  };
  const std::array next = {
      moments.NextMean(latest(running[0]), share),
      moments.NextVariance(latest(running[1]), share, node.scope().is_from_pytorch)};
  for (size_t i = 0; i < next.size(); ++i) {
    EntryOf(running[i]).updated = Module::IdOf(next[i]);
    node.AddOutput(next[i]);
  }
  const Value trains = IsPositive(AddSetting(node.module(), kTrainingSetting, DType::kFloat32));
  return FixedBatchNorm(x,
                        {node.Input(1), node.Input(2), Select(trains, moments.mean, running[0]),
                         Select(trains, moments.variance, running[1])},
                        node.Float("epsilon", 1e-5));
}

// PyTorch's exporter writes the evaluating form in either mode.
Translated TranslateBatchNormalization(OnnxNode& node) {
  const double share = 1 - node.Float("momentum", 0.9);
  const AtenCall& call = node.call();
  const bool was_training = call.name() == "_native_batch_norm_legit_functional" &&
                            call.Argument(5, "training") != "False";
  if (node.Int("training_mode", 0) != 0 || node.proto().output_size() > 1 || was_training)
    return NormalizeByBatch(node, share);
  return FixedBatchNorm(node.Input(0), {node.Input(1), node.Input(2), node.Input(3), node.Input(4)},
                        node.Float("epsilon", 1e-5));
}

Value InHeads(Value x, int64_t heads) { return x.rank() == 3 ? SplitHeads(x, heads) : x; }

Translated TranslateAttention(OnnxNode& node) {
  node.Ignore("softmax_precision");
  node.Ignore("qk_matmul_output_mode");  // It selects an output that is not supported.
  if (node.Input(4).valid() || node.Input(5).valid() || node.Input(6).valid()) {
    return InvalidArgument("a key cache is not supported; export with use_cache=False");
  }
  AttentionOptions options = {.causal = node.Int("is_causal", 0) != 0,
                              .mask = node.Input(3),
                              .soft_cap = node.Float("softcap", 0)};
  if (const AttributeProto* scale = node.Attribute("scale")) options.scale = scale->f();
  const Value query = InHeads(node.Input(0), node.Int("q_num_heads", 0));
  const Value key = InHeads(node.Input(1), node.Int("kv_num_heads", 0));
  const Value value = InHeads(node.Input(2), node.Int("kv_num_heads", 0));
  const Value result = Attention(query, key, value, options);
  return node.Input(0).rank() == 4 ? result : JoinHeads(result);
}

Translated TranslateRotaryEmbedding(OnnxNode& node) {
  const Value input = node.Input(0);
  const Value x = InHeads(input, node.Int("num_heads", 0));
  const int64_t given = node.Int("rotary_embedding_dim", 0);
  const int64_t width = given == 0 ? x.dim(-1) : given;
  if (x.rank() != 4 || width % 2 != 0) {
    return InvalidArgument("it takes heads of an even width, and num_heads with three axes");
  }
  const auto per_position = [&](Value cache) {
    if (node.Input(3).valid()) cache = Embedding(cache, node.Input(3));
    return Reshape(cache, {cache.dim(-3), 1, cache.dim(-2), width / 2});
  };
  const Value turned = Rotate(Slice(x, -1, 0, width), per_position(node.Input(1)),
                              per_position(node.Input(2)), node.Int("interleaved", 0) != 0);
  const Value result = Concat({turned, Slice(x, -1, width, x.dim(-1))}, -1);
  return input.rank() == 4 ? result : JoinHeads(result);
}

}  // namespace

OpTable LayerOps() {
  return {
      {"MatMul", {2, 2, [](OnnxNode& node) { return MatMul(node.Input(0), node.Input(1)); }}},
      {"Gemm", {2, 3, TranslateGemm}},
      {"LayerNormalization", {2, 3, [](OnnxNode& node) { return Normalize(node, true); }}},
      {"RMSNormalization", {2, 2, [](OnnxNode& node) { return Normalize(node, false); }}},
      {"BatchNormalization", {5, 5, TranslateBatchNormalization, 3}},
      {"RotaryEmbedding", {3, 4, TranslateRotaryEmbedding, 1}},
      {"Attention", {3, 7, TranslateAttention}},
  };
}

}  // namespace pipeshard::onnx
