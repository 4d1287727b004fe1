#include "pipeshard/compiler/layers/losses.h"

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

namespace {

// The loss of each label. It may be anything where a label does not count.
using LossFunction = Value (*)(Value scores, Value labels, Value counts);

Value CheckedCrossEntropy(Value logits, Value labels, Value counts) {
  // The kernel passes over one label, which is a mistake unless it is the one that is ignored.
  const Value skipped = ScalarLike(labels, kIgnoredLabel);
  const Value checked = Select(Equal(labels, skipped), ScalarLike(labels, -1), labels);
  return CrossEntropyLosses(logits, Select(counts, checked, skipped));
}

Value OrFirstClass(Value labels, Value counts) {
  return Select(counts, labels, ScalarLike(labels, 0));
}

Value NegativeLikelihood(Value logarithms, Value labels, Value counts) {
  const int64_t rows = NumElements(labels.shape());
  const Value picked =
      GatherRows(Reshape(logarithms, {rows, logarithms.dim(-1), 1}),
                 Reshape(OrFirstClass(labels, counts), {rows, 1}), /*wrap_negative=*/false);
  return -Reshape(picked, labels.shape());
}

// The loss against a distribution over the classes, which come last.
Value DistributionLosses(Value logits, Value shares, Value class_weights) {
  if (class_weights.valid()) shares = shares * class_weights;
  return -Reshape(Sum(LogSoftmax(logits) * shares, {-1}), Dims(logits, 0, logits.rank() - 1));
}

WeightedLosses OfLabels(LossFunction function, Value scores, Value labels,
                        const ClassLossOptions& options) {
  const auto& [class_weights, smoothing, ignored] = options;
  const Value counts = Not(Equal(labels, ScalarLike(labels, static_cast<double>(ignored))));
  Value losses = function(scores, labels, counts);
  Value weights = Cast(counts, DType::kFloat32);
  if (class_weights.valid()) {
    weights = weights * Embedding(class_weights, OrFirstClass(labels, counts));
    losses = losses * weights;
  }
  if (smoothing != 0) {
    const Value share = ScalarLike(scores, smoothing / static_cast<double>(scores.dim(-1)));
    losses = losses * (1 - smoothing) + DistributionLosses(scores, share, class_weights);
  }
  return {Select(counts, losses, ScalarLike(scores, 0)), weights};
}

}  // namespace

std::vector<int> ClassesLast(int rank) {
  std::vector<int> permutation = Axes(rank);
  permutation.erase(permutation.begin() + 1);
  permutation.push_back(1);
  return permutation;
}

WeightedLosses CrossEntropyOfLabels(Value logits, Value labels, const ClassLossOptions& options) {
  return OfLabels(CheckedCrossEntropy, logits, labels, options);
}

WeightedLosses NegativeLogLikelihood(Value logarithms, Value labels,
                                     const ClassLossOptions& options) {
  return OfLabels(NegativeLikelihood, logarithms, labels, options);
}

WeightedLosses CrossEntropyOfShares(Value logits, Value shares, const ClassLossOptions& options) {
  const double even = options.smoothing / static_cast<double>(logits.dim(-1));
  const Value losses =
      DistributionLosses(logits, shares * (1 - options.smoothing) + even, options.class_weights);
  return {losses, Broadcast(ScalarLike(logits, 1), losses.shape())};
}

Value WeightedMean(const WeightedLosses& parts) {
  const Value total = SumAll(parts.weights);
  return SumAll(parts.losses) / Select(Not(total), ScalarLike(total, 1), total);
}

}  // namespace pipeshard
