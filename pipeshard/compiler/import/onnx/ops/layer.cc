// Matrix products, norms and attention.
#include "pipeshard/compiler/import/onnx/file/mutations.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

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
  const int64_t width = SizeOfDims(x, axis, x.rank());
  const auto per_column = [&](int index) {
    return Reshape(Broadcast(node.Input(index), Dims(x, axis, x.rank())), {width});
  };
  Shape shape = Dims(x, 0, axis);
  shape.push_back(width);
  const Value rows = Reshape(x, shape);
  const Value scale = per_column(1);
  return Reshape(subtract_mean ? LayerNorm(rows, scale, per_column(2), epsilon)
                               : RmsNorm(rows, scale, epsilon),
                 x.shape());
}

Translated TranslateBatchNormalization(OnnxNode& node) {
  const Value x = node.Input(0);
  node.Ignore("momentum");
  if (node.Int("training_mode", 0) != 0 || node.proto().output_size() > 1) {
    return InvalidArgument(kNoRunningStatistics);
  }
  Shape shape(std::max(x.rank() - 1, 1), 1);
  shape[0] = x.dim(1);
  std::vector<Value> channels;
  for (int index = 1; index <= 4; ++index) channels.push_back(Reshape(node.Input(index), shape));
  const Value gain = channels[0] / Sqrt(channels[3] + node.Float("epsilon", 1e-5));
  return (x - channels[2]) * gain + channels[1];
}

// [batch, length, heads * width] -> [batch, heads, length, width].
Value SplitHeads(Value x, int64_t heads) {
  return x.rank() == 3 ? SwapAxes(Reshape(x, {x.dim(0), x.dim(1), heads, -1}), 1, 2) : x;
}

Translated TranslateAttention(OnnxNode& node) {
  node.Ignore("softmax_precision");
  node.Ignore("qk_matmul_output_mode");  // It selects an output that is not supported.
  if (node.Float("softcap", 0) != 0) return InvalidArgument("a softcap is not supported");
  if (node.Input(4).valid() || node.Input(5).valid() || node.Input(6).valid()) {
    return InvalidArgument("a key cache is not supported; export with use_cache=False");
  }
  AttentionOptions options = {.causal = node.Int("is_causal", 0) != 0, .mask = node.Input(3)};
  if (const AttributeProto* scale = node.Attribute("scale")) options.scale = scale->f();
  const Value query = SplitHeads(node.Input(0), node.Int("q_num_heads", 0));
  const Value key = SplitHeads(node.Input(1), node.Int("kv_num_heads", 0));
  const Value value = SplitHeads(node.Input(2), node.Int("kv_num_heads", 0));
  const Value result = Attention(query, key, value, options);
  if (node.Input(0).rank() == 4) return result;
  return Reshape(SwapAxes(result, 1, 2), {result.dim(0), result.dim(2), -1});
}

// Turns pairs of x[..., width] by angles[..., width / 2]. A pair is two neighbours if they are
// `interleaved`, and else has one element in each half.
Value Rotate(Value x, Value cosine, Value sine, bool interleaved) {
  Shape pairs = Dims(x, 0, x.rank() - 1);
  Shape halves = pairs;
  halves.push_back(x.dim(-1) / 2);
  pairs.insert(pairs.end(), {interleaved ? halves.back() : 2, interleaved ? 2 : halves.back()});
  const int axis = interleaved ? x.rank() : x.rank() - 1;
  const Value first = Slice(Reshape(x, pairs), axis, 0, 1);
  const Value second = Slice(Reshape(x, pairs), axis, 1, 2);
  const Value a = Reshape(first, halves);
  const Value b = Reshape(second, halves);
  return Reshape(Concat({Reshape(a * cosine - b * sine, first.shape()),
                         Reshape(a * sine + b * cosine, first.shape())},
                        axis),
                 x.shape());
}

Translated TranslateRotaryEmbedding(OnnxNode& node) {
  const Value input = node.Input(0);
  const Value x = SplitHeads(input, node.Int("num_heads", 0));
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
  return input.rank() == 4 ? result : Reshape(SwapAxes(result, 1, 2), input.shape());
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
