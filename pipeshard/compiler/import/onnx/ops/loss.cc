// The losses of a model that takes its own labels.
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/losses.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::onnx {
namespace {

Translated ReducedLosses(OnnxNode& node, const WeightedLosses& parts) {
  const std::string reduction = node.String("reduction", "mean");
  if (reduction == "none") return parts.losses;
  if (reduction == "sum") return SumAll(parts.losses);
  if (reduction != "mean") return InvalidArgument("there is no reduction '", reduction, "'");
  return WeightedMean(parts);
}

// The exporter drops it from the ONNX op.
absl::StatusOr<double> SmoothingOf(const OnnxNode& node) {
  if (node.call().name() != "cross_entropy_loss") return 0;
  return node.call().Number(5, "label_smoothing", 0);
}

Translated TranslateLoss(OnnxNode& node, bool takes_logits) {
  if (node.Input(0).rank() < 2) return InvalidArgument("its scores need rows and classes");
  const Value scores = Transpose(node.Input(0), ClassesLast(node.Input(0).rank()));
  const Value labels = node.Input(1);
  const Value class_weights = node.Input(2);
  const bool has_probabilities = takes_logits && labels.type() == node.Input(0).type();
  if ((!has_probabilities &&
       labels.type() != TensorType{DType::kInt64, Dims(scores, 0, scores.rank() - 1)}) ||
      (class_weights.valid() && class_weights.shape() != Shape{scores.dim(-1)})) {
    return InvalidArgument("its labels or weights do not fit the scores ",
                           node.Input(0).type().ToString());
  }
  ASSIGN_OR_RETURN(const double smoothing, SmoothingOf(node));
  const ClassLossOptions options = {class_weights, smoothing,
                                    node.Int("ignore_index", kIgnoredLabel)};
  if (has_probabilities) {
    const Value shares = Transpose(labels, ClassesLast(scores.rank()));
    return ReducedLosses(node, CrossEntropyOfShares(scores, shares, options));
  }
  return ReducedLosses(
      node, (takes_logits ? CrossEntropyOfLabels : NegativeLogLikelihood)(scores, labels, options));
}

Translated TranslateSoftmaxCrossEntropy(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Value loss, TranslateLoss(node, /*takes_logits=*/true));
  if (node.proto().output_size() > 1) {
    node.AddOutput(SwapAxes(LogSoftmax(SwapAxes(node.Input(0), 1, -1)), 1, -1));
  }
  return loss;
}

}  // namespace

OpTable LossOps() {
  const auto likelihood = [](OnnxNode& node) {
    return TranslateLoss(node, /*takes_logits=*/false);
  };
  return {
      {"SoftmaxCrossEntropyLoss", {2, 3, TranslateSoftmaxCrossEntropy, 2}},
      {"NegativeLogLikelihoodLoss", {2, 3, likelihood, 2}},
  };
}

}  // namespace pipeshard::onnx
