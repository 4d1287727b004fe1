// The losses of a model that takes its own labels.
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::onnx {
namespace {

// [rows, classes, ...] -> [rows, ..., classes].
std::vector<int> ClassesLast(int rank) {
  std::vector<int> permutation = Axes(rank);
  permutation.erase(permutation.begin() + 1);
  permutation.push_back(1);
  return permutation;
}

// The loss of each label, with the classes last. It may be anything where a label does not count.
using LossFunction = Value (*)(Value scores, Value labels, Value counts);

Value CrossEntropy(Value logits, Value labels, Value counts) {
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

Translated ReducedLosses(OnnxNode& node, Value losses, Value weights) {
  const std::string reduction = node.String("reduction", "mean");
  if (reduction == "none") return losses;
  if (reduction == "sum") return SumAll(losses);
  if (reduction != "mean") return InvalidArgument("there is no reduction '", reduction, "'");
  // If no label counts, the loss is 0 and not NaN. passes/loss.cc finds the labels by this form.
  const Value total = SumAll(weights);
  return SumAll(losses) / Select(Not(total), ScalarLike(total, 1), total);
}

// The loss against a distribution over the classes, which come last.
Value DistributionLosses(Value logits, Value shares, Value class_weights) {
  if (class_weights.valid()) shares = shares * class_weights;
  return -Reshape(Sum(LogSoftmax(logits) * shares, {-1}), Dims(logits, 0, logits.rank() - 1));
}

// The exporter drops it from the ONNX op.
absl::StatusOr<double> SmoothingOf(const OnnxNode& node) {
  if (node.call().name() != "cross_entropy_loss") return 0;
  return node.call().Number(5, "label_smoothing", 0);
}

// PyTorch's cross-entropy also takes a probability for each class, in place of a label.
Translated TranslateProbabilities(OnnxNode& node, Value logits, double smoothing) {
  node.Ignore("ignore_index");
  const Value given = Transpose(node.Input(1), ClassesLast(logits.rank()));
  const Value shares = given * (1 - smoothing) + smoothing / static_cast<double>(logits.dim(-1));
  const Value losses = DistributionLosses(logits, shares, node.Input(2));
  return ReducedLosses(node, losses, Broadcast(ScalarLike(logits, 1), losses.shape()));
}

Translated TranslateLoss(OnnxNode& node, LossFunction function) {
  if (node.Input(0).rank() < 2) return InvalidArgument("its scores need rows and classes");
  const Value scores = Transpose(node.Input(0), ClassesLast(node.Input(0).rank()));
  const Value labels = node.Input(1);
  const Value class_weights = node.Input(2);
  const bool has_probabilities = function == CrossEntropy && labels.type() == node.Input(0).type();
  if ((!has_probabilities &&
       labels.type() != TensorType{DType::kInt64, Dims(scores, 0, scores.rank() - 1)}) ||
      (class_weights.valid() && class_weights.shape() != Shape{scores.dim(-1)})) {
    return InvalidArgument("its labels or weights do not fit the scores ",
                           node.Input(0).type().ToString());
  }
  ASSIGN_OR_RETURN(const double smoothing, SmoothingOf(node));
  if (has_probabilities) return TranslateProbabilities(node, scores, smoothing);
  const auto ignored = static_cast<double>(node.Int("ignore_index", kIgnoredLabel));
  const Value counts = Not(Equal(labels, ScalarLike(labels, ignored)));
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
  return ReducedLosses(node, Select(counts, losses, ScalarLike(scores, 0)), weights);
}

Translated TranslateSoftmaxCrossEntropy(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Value loss, TranslateLoss(node, CrossEntropy));
  if (node.proto().output_size() > 1) {
    node.AddOutput(SwapAxes(LogSoftmax(SwapAxes(node.Input(0), 1, -1)), 1, -1));
  }
  return loss;
}

}  // namespace

OpTable LossOps() {
  const auto likelihood = [](OnnxNode& node) { return TranslateLoss(node, NegativeLikelihood); };
  return {
      {"SoftmaxCrossEntropyLoss", {2, 3, TranslateSoftmaxCrossEntropy, 2}},
      {"NegativeLogLikelihoodLoss", {2, 3, likelihood, 2}},
  };
}

}  // namespace pipeshard::onnx
