// PyTorch's losses over classes, which come last.
#pragma once

#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// Before they are reduced: a loss for each label, and what each counts for in a mean.
struct WeightedLosses {
  Value losses;
  Value weights;
};

struct ClassLossOptions {
  Value class_weights = {};
  double smoothing = 0;  // The share of the label's probability that is spread over all classes.
  int64_t ignored_label = -100;
};

// The permutation from [rows, classes, ...] to [rows, ..., classes].
std::vector<int> ClassesLast(int rank);

// Of int64 labels, from logits and from logarithms of probabilities.
WeightedLosses CrossEntropyOfLabels(Value logits, Value labels, const ClassLossOptions& options);
WeightedLosses NegativeLogLikelihood(Value logarithms, Value labels,
                                     const ClassLossOptions& options);
// Of a probability for each class, in place of a label.
WeightedLosses CrossEntropyOfShares(Value logits, Value shares, const ClassLossOptions& options);

// If no label counts, it is 0 and not NaN. passes/loss.cc finds the labels by this form.
Value WeightedMean(const WeightedLosses& parts);

}  // namespace pipeshard
