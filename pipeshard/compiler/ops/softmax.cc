// Softmax and cross-entropy along the last axis.
#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Tensors of the highest rank end in the classes; the others have one value for each row.
FactorRule RowFactors(const OpTypes& types, size_t rank, bool splits_classes = false) {
  const auto patterns = [&](const std::vector<TensorType>& tensors) {
    std::vector<std::string> list;
    list.reserve(tensors.size());
    for (const TensorType& type : tensors)
      list.push_back(Letters(type.shape.size(), splits_classes ? rank : rank - 1));
    return list;
  };
  return FactorRule::FromPatterns(types, patterns(types.operands), patterns(types.results));
}

// For the ops that compare classes with labels.
FactorRule LabelFactors(const OpTypes& types, int logits) {
  FactorRule rule = RowFactors(types, types.operands[logits].shape.size(), /*splits_classes=*/true);
  rule.NeedsPosition(rule.operands[logits].back());
  return rule;
}

void NoteClassTiles(const Emitter& emitter, int logits, proto::CrossEntropy& message) {
  const int last = static_cast<int>(emitter.operand_shape(logits).size()) - 1;
  if (const auto tiles = emitter.OperandTiles(logits, last)) *message.mutable_classes() = *tiles;
}

void LowerRows(Emitter& emitter, const proto::Kernel& kernel, const Shape& full) {
  const auto flat = [&](const Shape& shape) {
    return shape.size() == full.size() ? AsRows(shape) : Shape{NumElements(shape)};
  };
  std::vector<Strided> inputs(emitter.types().operands.size());
  std::vector<Strided> outputs(emitter.types().results.size());
  for (int i = 0; i < std::ssize(inputs); ++i) {
    inputs[i] = emitter.DenseOperand(i, flat(emitter.operand_shape(i)));
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    outputs[i] = emitter.Result(i, flat(emitter.result_shape(i)));
  }
  emitter.Emit(kernel, inputs, outputs);
}

absl::Span<const double> Row(const Array& array, int64_t row) {
  return absl::MakeConstSpan(array.values).subspan(row * array.dim(-1), array.dim(-1));
}

struct NoAttributes {};

// dy, y -> dx.
class SoftmaxGradientOp : public GradientOp<NoAttributes> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return "softmax_gradient"; }
  FactorRule Factors(const OpTypes& types) const override {
    return RowFactors(types, types.results[0].shape.size());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& dy = *operands[0];
    const Array& y = *operands[1];
    for (int64_t first = 0; first < y.size(); first += y.dim(-1)) {
      double expected = 0;
      for (int64_t i = first; i < first + y.dim(-1); ++i) expected += dy[i] * y[i];
      for (int64_t i = first; i < first + y.dim(-1); ++i) results[0][i] = y[i] * (dy[i] - expected);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_softmax_gradient();
    LowerRows(emitter, kernel, emitter.result_shape(0));
  }
};

class SoftmaxOp : public OpWith<SoftmaxRows> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return "softmax"; }
  FactorRule Factors(const OpTypes& types) const override {
    return RowFactors(types, types.results[0].shape.size());
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return Emit<SoftmaxGradientOp>(NoAttributes{}, {request.gradient, request.results[0]},
                                   request.results[0].type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    for (int64_t first = 0; first < x.size(); first += x.dim(-1)) {
      const std::vector<double> row = ReferenceSoftmax(Row(x, first / x.dim(-1)));
      std::ranges::copy(row, results[0].values.begin() + first);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_softmax();
    LowerRows(emitter, kernel, emitter.result_shape(0));
  }
};

// dloss, logits, labels, log_sum_exp -> dlogits.
class CrossEntropyGradientOp : public GradientOp<NoAttributes> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return "cross_entropy_gradient"; }
  FactorRule Factors(const OpTypes& types) const override { return LabelFactors(types, 1); }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& logits = *operands[1];
    for (int64_t i = 0; i < logits.size(); ++i) {
      const int64_t row = i / logits.dim(-1);
      const int64_t label = SaturateToInt64((*operands[2])[row]);
      if (label == kIgnoredLabel) continue;
      const double probability = std::exp(logits[i] - (*operands[3])[row]);
      results[0][i] = (*operands[0])[row] * (probability - (i % logits.dim(-1) == label ? 1 : 0));
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    NoteClassTiles(emitter, 1, *kernel.mutable_cross_entropy_gradient());
    LowerRows(emitter, kernel, emitter.result_shape(0));
  }
};

// A statistic for cross-entropy, whose gradient already accounts for it.
class LogSumExpOp : public GradientOp<RowStatistic> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return "log_sum_exp"; }
  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule = RowFactors(types, types.operands[0].shape.size(), /*splits_classes=*/true);
    for (FactorRule::Factor& factor : rule.factors) factor.reduction = Partial::Kind::kLogSumExp;
    return rule;
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    for (int64_t row = 0; row < results[0].size(); ++row) {
      const absl::Span<const double> logits = Row(*operands[0], row);
      const double largest = logits.empty() ? -INFINITY : std::ranges::max(logits);
      double sum = 0;
      for (double logit : logits) sum += std::exp(logit - largest);
      results[0][row] = std::isinf(largest) ? largest : largest + std::log(sum);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_log_sum_exp();
    LowerRows(emitter, kernel, emitter.operand_shape(0));
  }
};

// logits, labels, log_sum_exp -> loss.
class CrossEntropyOp : public OpWith<RowStatistic> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return "cross_entropy"; }
  FactorRule Factors(const OpTypes& types) const override { return LabelFactors(types, 0); }
  // It reads one logit of each row.

  Value Gradient(const GradientRequest& request, int operand) const override {
    if (operand != 0) return {};
    const std::vector<Value>& x = request.operands;
    return Emit<CrossEntropyGradientOp>(NoAttributes{}, {request.gradient, x[0], x[1], x[2]},
                                        x[0].type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    for (int64_t row = 0; row < results[0].size(); ++row) {
      const absl::Span<const double> logits = Row(*operands[0], row);
      const int64_t label = SaturateToInt64((*operands[1])[row]);
      if (label == kIgnoredLabel) continue;
      if (label < 0 || label >= std::ssize(logits)) {
        return InvalidArgument("label ", label, " is out of range for ", logits.size(), " classes");
      }
      results[0][row] = (*operands[2])[row] - logits[label];
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    NoteClassTiles(emitter, 0, *kernel.mutable_cross_entropy());
    LowerRows(emitter, kernel, emitter.operand_shape(0));
  }
};

}  // namespace

std::vector<double> ReferenceSoftmax(absl::Span<const double> scores) {
  const double largest = std::ranges::max(scores);
  std::vector<double> weights;
  double sum = 0;
  for (double score : scores) sum += weights.emplace_back(std::exp(score - largest));
  for (double& weight : weights) weight /= sum;
  return weights;
}

Value Softmax(Value x) {
  if (x.dtype() != DType::kFloat32 || x.rank() == 0) {
    return Refuse("softmax", {x}, "it takes floats with at least one axis");
  }
  return Emit<SoftmaxOp>(SoftmaxRows{}, {x}, x.type());
}

Value CrossEntropyLosses(Value logits, Value labels) {
  if (logits.dtype() != DType::kFloat32 || logits.rank() == 0 ||
      labels.type() !=
          TensorType{DType::kInt64, Shape(logits.shape().begin(), logits.shape().end() - 1)}) {
    return Refuse("cross-entropy", {logits, labels}, "it takes one integer for each row of logits");
  }
  const TensorType per_row = {DType::kFloat32, labels.shape()};
  const Value normalizer = Emit<LogSumExpOp>(RowStatistic{}, {logits}, per_row);
  return Emit<CrossEntropyOp>(RowStatistic{}, {logits, labels, normalizer}, per_row);
}

}  // namespace pipeshard
