#include "pipeshard/compiler/ops/attention/reference.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "pipeshard/base/random.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// One query: where its rows begin, and how it weighs the keys.
class Query {
 public:
  Query(const Attending& attending, absl::Span<const Array* const> operands, int64_t row)
      : attending_(attending), operands_(operands) {
    const Array& q = *operands[0];
    const Array& k = *operands[1];
    place_ = {row / q.dim(2) / q.dim(1), row / q.dim(2) % q.dim(1), row % q.dim(2)};
    first_key = (place_[0] * k.dim(1) + place_[1] / (q.dim(1) / k.dim(1))) * k.dim(2);
    const int64_t keys = attending.causal ? std::min(place_[2] + 1, k.dim(2)) : k.dim(2);
    std::vector<double> scores;
    double largest_bias = -INFINITY;
    for (int64_t key = 0; key < keys; ++key) {
      double score = 0;
      for (int64_t d = 0; d < q.dim(3); ++d)
        score += attending.scale * q[row * q.dim(3) + d] * k[(first_key + key) * q.dim(3) + d];
      const double bias = BiasOf(key);
      scores.push_back(Capped(score) + bias);
      largest_bias = std::max(largest_bias, bias);
      survivals.push_back(SurvivalOf(key));
    }
    scores.push_back(attending.has_sinks ? Read(attending.sinks_index(), 0) : -INFINITY);
    if (std::ranges::all_of(scores, [](double score) { return score == -INFINITY; })) return;
    weights = ReferenceSoftmax(scores);
    statistic = std::ranges::max(scores) - largest_bias - std::log(std::ranges::max(weights));
    sink_weight = weights.back();
    weights.pop_back();
  }

  // In an array that broadcasts to the scores.
  int64_t IndexIn(const Array& array, int64_t key) const {
    int64_t index = 0;
    for (int dim = 0; dim < 3; ++dim) index = index * array.dim(dim) + place_[dim] % array.dim(dim);
    return index * array.dim(3) + key % array.dim(3);
  }

  int64_t first_key = 0;
  std::vector<double> weights;    // Before dropout. None if it sees no key.
  std::vector<double> survivals;  // What dropout multiplies each by.
  std::vector<double> slopes;     // Of the soft cap.
  double sink_weight = 0;
  double statistic = -INFINITY;

 private:
  double Read(int operand, int64_t key) const {
    return (*operands_[operand])[IndexIn(*operands_[operand], key)];
  }

  double Capped(double score) {
    const double cap = attending_.soft_cap;
    const double share = cap > 0 ? std::tanh(score / cap) : 0;
    slopes.push_back(1 - share * share);
    return cap > 0 ? cap * share : score;
  }

  double BiasOf(int64_t key) const {
    if (!attending_.mask) return attending_.has_bias ? Read(attending_.bias_index(), key) : 0;
    std::vector<double> values(attending_.mask_inputs);
    for (int i = 0; i < attending_.mask_inputs; ++i)
      values[i] = Read(Attending::kFirstExtra + i, key);
    for (const proto::Elementwise::Step& step : attending_.mask->steps()) {
      std::array<double, 3> at = {step.constant()};
      for (int i = 0; i < step.operands_size(); ++i) at[i] = values[step.operands(i)];
      values.push_back(ApplyFunction(step.function(), ToDType(step.type()), at[0], at[1], at[2]));
    }
    return values[attending_.mask->results(0)];
  }

  double SurvivalOf(int64_t key) const {
    if (!attending_.has_dropout) return 1;
    const int first = attending_.dropout_index();
    const double rate = Read(first + 1, 0);
    const double chance =
        RandomUniformAt(SaturateToInt64(Read(first, 0)), SaturateToInt64(Read(first + 2, 0)) + key);
    return chance < rate ? 0 : 1 / (1 - rate);
  }

  const Attending& attending_;
  absl::Span<const Array* const> operands_;
  std::array<int64_t, 3> place_ = {};  // Its batch, head and position.
};

void DifferentiateQuery(const Attending& attending, const Operands& operands, int64_t row,
                        std::vector<Array>& results) {
  const Array& q = *operands[1];
  const Array& v = *operands[3];
  const Query query(attending, absl::MakeConstSpan(operands).subspan(1), row);
  std::vector<double> weight_gradients(query.weights.size());
  double expected = 0;
  for (int64_t t = 0; t < std::ssize(query.weights); ++t) {
    for (int64_t e = 0; e < v.dim(3); ++e) {
      const double dy = (*operands[0])[row * v.dim(3) + e] * query.survivals[t];
      weight_gradients[t] += dy * v[(query.first_key + t) * v.dim(3) + e];
      results[2][(query.first_key + t) * v.dim(3) + e] += dy * query.weights[t];
    }
    expected += weight_gradients[t] * query.weights[t];
  }
  if (attending.has_sinks) results.back()[row] = -query.sink_weight * expected;
  const bool has_dbias = std::ssize(results) > (attending.has_sinks ? 4 : 3);
  for (int64_t t = 0; t < std::ssize(query.weights); ++t) {
    const double score_gradient = query.weights[t] * (weight_gradients[t] - expected);
    if (has_dbias) results[3][query.IndexIn(results[3], t)] += score_gradient;
    const double product_gradient = attending.scale * query.slopes[t] * score_gradient;
    for (int64_t d = 0; d < q.dim(3); ++d) {
      const int64_t q_at = row * q.dim(3) + d;
      const int64_t k_at = (query.first_key + t) * q.dim(3) + d;
      results[0][q_at] += product_gradient * (*operands[2])[k_at];
      results[1][k_at] += product_gradient * q[q_at];
    }
  }
}

}  // namespace

void EvaluateAttention(const Attending& attending, const Operands& operands,
                       std::vector<Array>& results) {
  const int64_t width = results[0].dim(3);
  for (int64_t first = 0; first < results[0].size(); first += width) {
    const Query query(attending, operands, first / width);
    if (results.size() > 1) results[1][first / width] = query.statistic;
    for (int64_t i = 0; i < std::ssize(query.weights) * width; ++i) {
      results[0][first + i % width] += query.weights[i / width] * query.survivals[i / width] *
                                       (*operands[2])[query.first_key * width + i];
    }
  }
}

void EvaluateAttentionGradient(const Attending& attending, const Operands& operands,
                               std::vector<Array>& results) {
  for (int64_t row = 0; row < AsRows(operands[1]->type.shape)[0]; ++row)
    DifferentiateQuery(attending, operands, row, results);
}

}  // namespace pipeshard
