// Attention as one op, in memory linear in the length. Its gradient computes the weights again.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ops/attention/reference.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

constexpr int kQueryDim = 2;

std::string Describe(const Attending& attending, const char* name) {
  std::string text = absl::StrFormat("%s(%.9g", name, attending.scale);
  if (attending.causal) text += ",causal";
  if (attending.soft_cap > 0) absl::StrAppendFormat(&text, ",cap %.9g", attending.soft_cap);
  if (attending.mask)
    absl::StrAppendFormat(&text, ",mask #%x", Fingerprint(attending.mask->SerializeAsString()));
  if (attending.has_sinks) text += ",sinks";
  if (attending.has_dropout) text += ",dropout";
  if (attending.keeps_statistics) text += ",statistics";
  if (attending.deterministic) text += ",deterministic";
  return text + ")";
}

// With p periods, the device with the latest queries has at most 1/p more causal work than the
// mean. Short periods would leave each device less than a kernel's block of queries.
int64_t CountPeriods(int64_t queries) {
  constexpr int64_t kMostPeriods = 32;
  int64_t periods = kMostPeriods;
  while (periods > 1 && (queries % periods != 0 || 4 * periods * periods > queries)) --periods;
  return periods;
}

// Batches split, and so do key heads together with their groups of query heads. A single key head
// is broadcast, like a bias that all heads share. Queries split, and each tile needs all keys.
// `query` is the index of that operand. Its keys and values follow, as do their gradients the first
// result.
FactorRule AttentionFactors(const OpTypes& types, int query) {
  const Shape& queries = types.operands[query].shape;
  const int64_t key_heads = types.operands[query + 1].shape[1];
  const int64_t count = CountPeriods(queries[kQueryDim]);
  FactorRule rule;
  const int batch = rule.AddFactor({queries[0]});
  const int group = rule.AddFactor({key_heads});
  const int member = rule.AddFactor({queries[1] / key_heads, /*splittable=*/key_heads == 1});
  const int periods = rule.AddFactor({count, /*splittable=*/false});
  const int period = rule.AddFactor({.size = queries[kQueryDim] / count, .needs_position = true});
  const auto dims_of = [&](const TensorType& type, bool is_of_keys) {
    FactorRule::Dims dims(4);
    if (type.shape[0] > 1) dims[0] = {batch};
    if (type.shape[1] > 1 && key_heads > 1) dims[1].push_back(group);
    if (type.shape[1] > key_heads) dims[1].push_back(member);
    if (type.shape[kQueryDim] > 1 && !is_of_keys) dims[kQueryDim] = {periods, period};
    return dims;
  };
  for (int i = 0; i < std::ssize(types.operands); ++i)
    rule.operands.push_back(dims_of(types.operands[i], i == query + 1 || i == query + 2));
  for (int i = 0; i < std::ssize(types.results); ++i)
    rule.results.push_back(dims_of(types.results[i], query > 0 && (i == 1 || i == 2)));
  return rule;
}

Shape QueriesOf(const Shape& heads) { return {heads[0], heads[1], heads[2]}; }

proto::Attention KernelOptions(const Attending& attending, const Emitter& emitter) {
  proto::Attention options;
  options.set_scale(attending.scale);
  options.set_causal(attending.causal);
  options.set_deterministic(attending.deterministic);
  options.set_soft_cap(attending.soft_cap);
  options.set_has_sinks(attending.has_sinks);
  options.set_has_dropout(attending.has_dropout);
  options.set_mask_inputs(attending.mask_inputs);
  if (attending.mask) *options.mutable_mask() = *attending.mask;
  const std::optional<proto::Tiles> queries = emitter.OperandTiles(0, kQueryDim);
  if (queries && attending.causal) *options.mutable_queries() = *queries;
  return options;
}

// The operands as they lie, with the extras at the shapes of the scores and of the queries.
std::vector<Strided> KernelInputs(const Attending& attending, Emitter& emitter, int query) {
  std::vector<Strided> inputs(emitter.types().operands.size());
  for (int i = 0; i < std::ssize(inputs); ++i) inputs[i] = emitter.Operand(i);
  Shape scores = inputs[query].shape;
  scores[3] = inputs[query + 1].shape[2];
  const int of_scores = attending.has_bias ? 1 : attending.mask_inputs;
  for (int extra = 0; extra < attending.operand_count() - Attending::kFirstExtra; ++extra) {
    Strided& input = inputs[query + Attending::kFirstExtra + extra];
    input = input.BroadcastTo(scores);
    if (extra < of_scores) continue;
    input.shape.pop_back();
    input.strides.pop_back();
  }
  if (std::ssize(inputs) > query + attending.operand_count())
    inputs.back() = emitter.Dense(inputs.back(), QueriesOf(scores));
  return inputs;
}

// Lays a result out as [batch, length, heads, width], since models merge the heads next.
Strided HeadsInnermost(Emitter& emitter, int result) {
  Shape shape = emitter.result_shape(result);
  std::swap(shape[1], shape[2]);
  Strided view =
      emitter.Allocate({emitter.types().results[result].dtype, shape}).Transposed({0, 2, 1, 3});
  emitter.SetResult(result, view);
  return view;
}

TensorType WithWidth(TensorType heads, int64_t width) {
  heads.shape[3] = width;
  return heads;
}

// dy, the forward op's operands, optional y and statistics -> dq, dk, dv, optional dbias, and with
// sinks their gradient for each query.
class AttentionGradientOp : public GradientOp<Attending> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return Describe(attributes(), "attention_gradient"); }
  FactorRule Factors(const OpTypes& types) const override { return AttentionFactors(types, 1); }
  bool HasProducts() const override { return true; }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    EvaluateAttentionGradient(attributes(), operands, results);
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    std::vector<Strided> outputs = {HeadsInnermost(emitter, 0), HeadsInnermost(emitter, 1),
                                    HeadsInnermost(emitter, 2)};
    const auto results = static_cast<int>(emitter.types().results.size());
    for (int i = 3; i < results; ++i) {
      const bool is_of_sinks = attributes().has_sinks && i + 1 == results;
      const Shape& shape = emitter.result_shape(i);
      outputs.push_back(emitter.Result(i, is_of_sinks ? QueriesOf(shape) : shape));
    }
    proto::Kernel kernel;
    *kernel.mutable_attention_gradient() = KernelOptions(attributes(), emitter);
    emitter.Emit(kernel, KernelInputs(attributes(), emitter, 1), outputs);
  }
};

class AttentionOp : public OpWith<Attending> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return Describe(attributes(), "attention"); }
  FactorRule Factors(const OpTypes& types) const override { return AttentionFactors(types, 0); }
  bool HasProducts() const override { return true; }

  // Every operand asks for the same node, and Emit makes it once.
  Value Gradient(const GradientRequest& request, int operand) const override {
    const Attending& attending = attributes();
    const std::vector<Value>& given = request.operands;
    std::vector<Value> operands = {request.gradient};
    operands.insert(operands.end(), given.begin(), given.end());
    if (attending.keeps_statistics)
      operands.insert(operands.end(), request.results.begin(), request.results.end());
    std::vector<TensorType> results = {given[0].type(), given[1].type(), given[2].type()};
    if (attending.has_bias && request.wanted[attending.bias_index()])
      results.push_back(given[attending.bias_index()].type());
    if (attending.has_sinks) results.push_back(WithWidth(given[0].type(), 1));
    const std::vector<Value> gradients =
        Emit(std::make_shared<AttentionGradientOp>(attending), operands, results);
    if (operand == attending.sinks_index()) return SumTo(gradients.back(), given[operand].shape());
    return operand < Attending::kFirstExtra || operand == attending.bias_index()
               ? gradients[operand]
               : Refuse("attention", given, "its mask and its rate of dropout have no gradient");
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    EvaluateAttention(attributes(), operands, results);
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    *kernel.mutable_attention() = KernelOptions(attributes(), emitter);
    std::vector<Strided> outputs = {HeadsInnermost(emitter, 0)};
    if (attributes().keeps_statistics) {
      outputs.push_back(emitter.Result(1, QueriesOf(emitter.result_shape(1))));
    }
    emitter.Emit(kernel, KernelInputs(attributes(), emitter, 0), outputs);
  }
};

bool AreCompatible(Value q, Value k, Value v) {
  const auto is_heads = [&](Value x) {
    return x.dtype() == DType::kFloat32 && x.rank() == 4 && x.dim(0) == q.dim(0) &&
           NumElements(x.shape()) > 0;
  };
  return is_heads(q) && is_heads(k) && is_heads(v) && q.dim(1) % k.dim(1) == 0 &&
         k.dim(1) == v.dim(1) && k.dim(2) == v.dim(2) && q.dim(3) == k.dim(3);
}

// Empty if there is nothing wrong with them.
std::string FaultOf(const AttentionOptions& options, const Shape& scores) {
  const Value mask = options.mask;
  if (mask.valid() &&
      (mask.dtype() == DType::kInt64 || BroadcastShapes(mask.shape(), scores) != scores)) {
    return "the mask must be bools or floats that broadcast to " + ShapeToString(scores);
  }
  if (options.sinks.valid() && options.sinks.type() != TensorType{DType::kFloat32, {scores[1]}})
    return "the sinks must be a float for each head of the queries";
  if (!(options.soft_cap >= 0 && options.soft_cap <= std::numeric_limits<float>::max()))
    return "the soft cap must be finite and not negative";
  return options.dropout >= 0 && options.dropout < 1 ? "" : "the dropout must be from 0 up to 1";
}

}  // namespace

std::optional<int> QueryFactorOf(const FactorRule& attention) {
  const std::vector<int>& factors = attention.operands[0][kQueryDim];
  return factors.empty() ? std::nullopt : std::optional(factors.back());
}

AttentionParts AttentionParts::Of(const Attending& attending, const std::vector<Value>& operands) {
  const auto at = [&](int index) { return index < 0 ? Value() : operands[index]; };
  const auto extras = operands.begin() + Attending::kFirstExtra;
  AttentionParts parts = {operands[0],
                          operands[1],
                          operands[2],
                          attending,
                          at(attending.bias_index()),
                          {extras, extras + attending.mask_inputs},
                          at(attending.sinks_index())};
  if (attending.has_dropout)
    parts.dropout = {at(attending.dropout_index()), at(attending.dropout_index() + 1)};
  return parts;
}

Value Attend(const AttentionParts& parts) {
  std::vector<Value> operands = {parts.query, parts.key, parts.value};
  if (!Usable(operands)) return {};
  const auto add = [&](Value extra) { operands.push_back(WithoutBroadcast(WithRank(extra, 4))); };
  Attending attending = parts.attending;
  attending.mask_inputs = static_cast<int>(parts.mask_inputs.size());
  attending.has_bias = parts.bias.valid();
  attending.has_sinks = parts.sinks.valid();
  attending.has_dropout = parts.dropout.key.valid();
  attending.keeps_statistics &= !attending.has_sinks && !attending.has_dropout;
  std::ranges::for_each(parts.mask_inputs, add);
  if (attending.has_bias) add(parts.bias);
  if (attending.has_sinks) add(parts.sinks);
  const TensorType of_queries = WithWidth(parts.query.type(), 1);
  if (attending.has_dropout) {
    add(parts.dropout.key);
    add(parts.dropout.rate);
    add(FlatPositions(Module::Of(parts.query), of_queries.shape) *
        static_cast<double>(parts.key.dim(2)));
  }
  std::vector<TensorType> results = {WithWidth(of_queries, parts.value.dim(3))};
  if (attending.keeps_statistics) results.push_back(of_queries);
  return Emit(std::make_shared<AttentionOp>(attending), operands, results)[0];
}

Value Attention(Value query, Value key, Value value, const AttentionOptions& options) {
  std::vector<Value> operands = {query, key, value};
  for (const Value extra : {options.mask, options.sinks}) {
    if (extra.valid()) operands.push_back(extra);
  }
  if (!Usable(operands)) return {};
  if (!AreCompatible(query, key, value)) {
    return Refuse("attention", {query, key, value},
                  "it takes matching [batch, heads, length, width] floats");
  }
  const std::string fault =
      FaultOf(options, {query.dim(0), query.dim(1), query.dim(2), key.dim(2)});
  if (!fault.empty()) return Refuse("attention", operands, fault);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.dim(3))));
  AttentionParts parts = {query,
                          key,
                          value,
                          {.scale = static_cast<float>(scale),
                           .causal = options.causal,
                           .soft_cap = static_cast<float>(options.soft_cap)},
                          options.mask};
  if (parts.bias.valid() && parts.bias.dtype() == DType::kBool)
    parts.bias = Select(parts.bias, ScalarLike(query, 0), ScalarLike(query, -INFINITY));
  if (options.sinks.valid()) parts.sinks = Reshape(options.sinks, {1, -1, 1, 1});
  if (options.dropout > 0) parts.dropout = DrawForDropout(Module::Of(query), options.dropout);
  return Attend(parts);
}

}  // namespace pipeshard
