// Attention as one op, in memory linear in the length. Its gradient computes the weights again.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

std::string Describe(const Attending& attending, const char* name) {
  return absl::StrFormat("%s(%.9g%s%s%s)", name, attending.scale, attending.causal ? ",causal" : "",
                         attending.keeps_statistics ? ",statistics" : "",
                         attending.deterministic ? ",deterministic" : "");
}

void CopyTo(const Attending& attending, proto::Attention& attention) {
  attention.set_scale(attending.scale);
  attention.set_causal(attending.causal);
  attention.set_deterministic(attending.deterministic);
}

// Batches split, and so do key heads together with their groups of query heads. A single key head
// is broadcast, like a bias that all heads share.
FactorRule HeadFactors(const OpTypes& types, int64_t heads, int64_t key_heads) {
  FactorRule rule;
  const int batch = rule.AddFactor({types.results[0].shape[0]});
  const int group = rule.AddFactor({key_heads});
  const int member = rule.AddFactor({heads / key_heads, /*splittable=*/key_heads == 1});
  const auto dims_of = [&](const TensorType& type) {
    FactorRule::Dims dims(4);
    if (type.shape[0] > 1) dims[0] = {batch};
    if (type.shape[1] > 1 && key_heads > 1) dims[1].push_back(group);
    if (type.shape[1] > key_heads) dims[1].push_back(member);
    return dims;
  };
  for (const TensorType& type : types.operands) rule.operands.push_back(dims_of(type));
  for (const TensorType& type : types.results) rule.results.push_back(dims_of(type));
  return rule;
}

// One query of the reference: where its rows begin, and how it weighs the keys.
struct Query {
  Query(const Attending& attending, absl::Span<const Array* const> operands, int64_t row) {
    const Array& q = *operands[0];
    const Array& k = *operands[1];
    const int64_t position = row % q.dim(2);
    const int64_t head = row / q.dim(2) % q.dim(1);
    const int64_t batch = row / q.dim(2) / q.dim(1);
    first_key = (batch * k.dim(1) + head / (q.dim(1) / k.dim(1))) * k.dim(2);
    double largest_bias = 0;
    std::vector<double> scores(attending.causal ? std::min(position + 1, k.dim(2)) : k.dim(2));
    for (int64_t t = 0; t < std::ssize(scores); ++t) {
      for (int64_t d = 0; d < q.dim(3); ++d) {
        scores[t] += attending.scale * q[row * q.dim(3) + d] * k[(first_key + t) * q.dim(3) + d];
      }
      if (operands.size() % 2 == 1) continue;
      const Array& bias = *operands[3];
      const int64_t bias_head = batch % bias.dim(0) * bias.dim(1) + head % bias.dim(1);
      const int64_t bias_row = bias_head * bias.dim(2) + position % bias.dim(2);
      scores[t] += bias[bias_at.emplace_back(bias_row * bias.dim(3) + t % bias.dim(3))];
      largest_bias = t == 0 ? bias[bias_at[t]] : std::max(largest_bias, bias[bias_at[t]]);
    }
    if (std::ranges::any_of(scores, [](double score) { return score != -INFINITY; })) {
      weights = ReferenceSoftmax(scores);
      statistic = std::ranges::max(scores) - largest_bias - std::log(std::ranges::max(weights));
    }
  }

  int64_t first_key;
  std::vector<double> weights;  // None if it sees no key.
  std::vector<int64_t> bias_at;
  double statistic = -INFINITY;
};

Shape QueriesOf(const Shape& heads) { return {heads[0], heads[1], heads[2]}; }

// The operands as they lie; the bias, if there is one after `query`, at the scores' shape.
std::vector<Strided> KernelInputs(Emitter& emitter, int query) {
  std::vector<Strided> inputs(emitter.types().operands.size());
  for (int i = 0; i < std::ssize(inputs); ++i) inputs[i] = emitter.Operand(i);
  const int64_t optional = std::ssize(inputs) - (query + 3);
  if (optional >= 2) inputs.back() = emitter.Dense(inputs.back(), QueriesOf(inputs[query].shape));
  if (optional % 2 == 1) {
    Shape scores = inputs[query].shape;
    scores[3] = inputs[query + 1].shape[2];
    inputs[query + 3] = inputs[query + 3].BroadcastTo(scores);
  }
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

// dy, q, k, v, optional bias, optional y and statistics -> dq, dk, dv, optional dbias.
class AttentionGradientOp : public GradientOp<Attending> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return Describe(attributes(), "attention_gradient"); }
  FactorRule Factors(const OpTypes& types) const override {
    return HeadFactors(types, types.operands[1].shape[1], types.operands[2].shape[1]);
  }
  bool HasProducts() const override { return true; }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    for (int64_t row = 0; row < AsRows(operands[1]->type.shape)[0]; ++row) {
      EvaluateQuery(operands, row, results);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    std::vector<Strided> outputs = {HeadsInnermost(emitter, 0), HeadsInnermost(emitter, 1),
                                    HeadsInnermost(emitter, 2)};
    if (emitter.types().results.size() > 3) {
      outputs.push_back(emitter.Result(3, emitter.result_shape(3)));
    }
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_attention_gradient());
    emitter.Emit(kernel, KernelInputs(emitter, 1), outputs);
  }

 private:
  void EvaluateQuery(const Operands& operands, int64_t row, std::vector<Array>& results) const {
    const Array& q = *operands[1];
    const Array& v = *operands[3];
    const Query query(attributes(), absl::MakeConstSpan(operands).subspan(1), row);
    std::vector<double> weight_gradients(query.weights.size());
    double expected = 0;
    for (int64_t t = 0; t < std::ssize(query.weights); ++t) {
      for (int64_t e = 0; e < v.dim(3); ++e) {
        const double dy = (*operands[0])[row * v.dim(3) + e];
        weight_gradients[t] += dy * v[(query.first_key + t) * v.dim(3) + e];
        results[2][(query.first_key + t) * v.dim(3) + e] += dy * query.weights[t];
      }
      expected += weight_gradients[t] * query.weights[t];
    }
    for (int64_t t = 0; t < std::ssize(query.weights); ++t) {
      const double score_gradient = query.weights[t] * (weight_gradients[t] - expected);
      if (results.size() > 3) results[3][query.bias_at[t]] += score_gradient;
      for (int64_t d = 0; d < q.dim(3); ++d) {
        const int64_t q_at = row * q.dim(3) + d;
        const int64_t k_at = (query.first_key + t) * q.dim(3) + d;
        results[0][q_at] += attributes().scale * score_gradient * (*operands[2])[k_at];
        results[1][k_at] += attributes().scale * score_gradient * q[q_at];
      }
    }
  }
};

// q, k, v, optional bias.
class AttentionOp : public OpWith<Attending> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return Describe(attributes(), "attention"); }
  FactorRule Factors(const OpTypes& types) const override {
    return HeadFactors(types, types.operands[0].shape[1], types.operands[1].shape[1]);
  }
  bool HasProducts() const override { return true; }

  // Every operand asks for the same node, and Emit makes it once.
  Value Gradient(const GradientRequest& request, int operand) const override {
    std::vector<Value> operands = {request.gradient};
    std::vector<TensorType> results;
    for (size_t i = 0; i < request.operands.size(); ++i) {
      operands.push_back(request.operands[i]);
      if (i < 3 || request.wanted[i]) results.push_back(request.operands[i].type());
    }
    if (attributes().keeps_statistics) {
      operands.insert(operands.end(), request.results.begin(), request.results.end());
    }
    return Emit(std::make_shared<AttentionGradientOp>(attributes()), operands, results)[operand];
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const int64_t width = results[0].dim(3);
    for (int64_t first = 0; first < results[0].size(); first += width) {
      const Query query(attributes(), operands, first / width);
      if (results.size() > 1) results[1][first / width] = query.statistic;
      for (int64_t i = 0; i < std::ssize(query.weights) * width; ++i) {
        results[0][first + i % width] +=
            query.weights[i / width] * (*operands[2])[query.first_key * width + i];
      }
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_attention());
    std::vector<Strided> outputs = {HeadsInnermost(emitter, 0)};
    if (attributes().keeps_statistics) {
      outputs.push_back(emitter.Result(1, QueriesOf(emitter.result_shape(1))));
    }
    emitter.Emit(kernel, KernelInputs(emitter, 0), outputs);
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

}  // namespace

Value AttentionWithStatistics(Attending attending, const std::vector<Value>& operands) {
  attending.keeps_statistics = true;
  const auto of_width = [&](int64_t width) {
    TensorType type = operands[0].type();
    type.shape[3] = width;
    return type;
  };
  return Emit(std::make_shared<AttentionOp>(attending), operands,
              {of_width(operands[2].dim(3)), of_width(1)})[0];
}

Value Attention(Value query, Value key, Value value, const AttentionOptions& options) {
  std::vector<Value> operands = {query, key, value};
  if (!Usable(operands)) return {};
  if (!AreCompatible(query, key, value)) {
    return Refuse("attention", operands, "it takes matching [batch, heads, length, width] floats");
  }
  if (options.mask.valid()) {
    const Shape scores = {query.dim(0), query.dim(1), query.dim(2), key.dim(2)};
    Value bias = options.mask;
    if (bias.dtype() == DType::kInt64 || BroadcastShapes(bias.shape(), scores) != scores) {
      return Refuse("attention", {query, key, value, bias},
                    "the mask must be bools or floats that broadcast to " + ShapeToString(scores));
    }
    if (bias.dtype() == DType::kBool) {
      bias = Select(bias, ScalarLike(query, 0), ScalarLike(query, -INFINITY));
    }
    operands.push_back(WithoutBroadcast(WithRank(bias, 4)));
  }
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.dim(3))));
  return Emit<AttentionOp>(
      Attending{static_cast<float>(scale), options.causal}, operands,
      {DType::kFloat32, {query.dim(0), query.dim(1), query.dim(2), value.dim(3)}});
}

}  // namespace pipeshard
