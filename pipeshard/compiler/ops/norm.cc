// Layer and RMS normalization along the last axis.
#include <cmath>

#include "absl/strings/str_format.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

std::string Describe(const Normalization& normalization, const char* suffix) {
  return absl::StrFormat("%s_norm%s(%.9g)", normalization.subtract_mean ? "layer" : "rms", suffix,
                         normalization.epsilon);
}

void CopyTo(const Normalization& normalization, proto::Norm& norm) {
  norm.set_epsilon(normalization.epsilon);
  norm.set_subtract_mean(normalization.subtract_mean);
}

std::string RowPattern(const TensorType& x) { return Letters(x.shape.size(), x.shape.size() - 1); }

double Normalized(const Array& x, const Array& statistics, int64_t i) {
  const int64_t row = i / x.dim(-1);
  return (x[i] - statistics[2 * row]) * statistics[2 * row + 1];
}

// Both gradients take dy, x, scale and the statistics.
FactorRule GradientFactors(const OpTypes& types, bool of_scale) {
  const std::string rows = RowPattern(types.operands[0]);
  return FactorRule::FromPatterns(types, {rows, rows, "_", rows}, {of_scale ? "_" : rows});
}

std::vector<Strided> GradientInputs(Emitter& emitter) {
  const Shape rows = AsRows(emitter.operand_shape(0));
  return {emitter.DenseOperand(0, rows), emitter.DenseOperand(1, rows),
          emitter.DenseOperand(2, {rows[1]}), emitter.DenseOperand(3, {rows[0], 2})};
}

class NormInputGradientOp : public GradientOp<Normalization> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return Describe(attributes(), "_input_gradient"); }
  FactorRule Factors(const OpTypes& types) const override { return GradientFactors(types, false); }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[1];
    const Array& statistics = *operands[3];
    const int64_t width = x.dim(-1);
    const auto scaled = [&](int64_t i) { return (*operands[0])[i] * (*operands[2])[i % width]; };
    for (int64_t first = 0; first < x.size(); first += width) {
      double sum = 0;
      double projection = 0;
      for (int64_t i = first; i < first + width; ++i) {
        sum += attributes().subtract_mean ? scaled(i) : 0;
        projection += scaled(i) * Normalized(x, statistics, i);
      }
      for (int64_t i = first; i < first + width; ++i) {
        const double shared = sum + projection * Normalized(x, statistics, i);
        results[0][i] =
            (scaled(i) - shared / static_cast<double>(width)) * statistics[2 * (i / width) + 1];
      }
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_norm_input_gradient());
    const std::vector<Strided> inputs = GradientInputs(emitter);
    emitter.Emit(kernel, inputs, {emitter.Result(0, inputs[0].shape)});
  }
};

class NormScaleGradientOp : public GradientOp<Normalization> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return Describe(attributes(), "_scale_gradient"); }
  FactorRule Factors(const OpTypes& types) const override { return GradientFactors(types, true); }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[1];
    for (int64_t i = 0; i < x.size(); ++i) {
      results[0][i % x.dim(-1)] += (*operands[0])[i] * Normalized(x, *operands[3], i);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_norm_scale_gradient());
    const std::vector<Strided> inputs = GradientInputs(emitter);
    emitter.Emit(kernel, inputs, {emitter.Result(0, inputs[2].shape)});
  }

  bool CanAccumulate() const override { return true; }
};

// x, scale, optional bias -> y, and each row's mean and reciprocal deviation.
class NormOp : public OpWith<Normalization> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return Describe(attributes(), ""); }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string rows = RowPattern(types.operands[0]);
    return FactorRule::FromPatterns(types, {rows, "_", "_"}, {rows, rows});
  }

  Value Gradient(const GradientRequest& request, int operand) const override {
    const TensorType& type = request.operands[operand].type();
    if (operand == 2) return SumTo(request.gradient, type.shape);
    const std::vector<Value> operands = {request.gradient, request.operands[0], request.operands[1],
                                         request.results[1]};
    return operand == 0 ? Emit<NormInputGradientOp>(attributes(), operands, type)
                        : Emit<NormScaleGradientOp>(attributes(), operands, type);
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    const int64_t width = x.dim(-1);
    const double share = 1 / static_cast<double>(width);
    for (int64_t first = 0; first < x.size(); first += width) {
      double mean = 0;
      double variance = 0;
      for (int64_t c = 0; c < width && attributes().subtract_mean; ++c)
        mean += x[first + c] * share;
      for (int64_t c = 0; c < width; ++c) variance += std::pow(x[first + c] - mean, 2) * share;
      results[1][2 * (first / width)] = mean;
      results[1][2 * (first / width) + 1] = 1 / std::sqrt(variance + attributes().epsilon);
      for (int64_t c = 0; c < width; ++c) {
        results[0][first + c] = Normalized(x, results[1], first + c) * (*operands[1])[c] +
                                (operands.size() > 2 ? (*operands[2])[c] : 0);
      }
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Shape rows = AsRows(emitter.operand_shape(0));
    std::vector<Strided> inputs = {emitter.DenseOperand(0, rows)};
    for (int i = 1; i < std::ssize(emitter.types().operands); ++i) {
      inputs.push_back(emitter.DenseOperand(i, {rows[1]}));
    }
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_norm());
    emitter.Emit(kernel, inputs, {emitter.Result(0, rows), emitter.Result(1, {rows[0], 2})});
  }
};

Value Normalize(const std::vector<Value>& operands, Normalization normalization) {
  const Value x = operands[0];
  const TensorType per_column = {DType::kFloat32, {x.dim(-1)}};
  if (x.dtype() != DType::kFloat32 || x.rank() == 0 || x.dim(-1) == 0 ||
      operands[1].type() != per_column || operands.back().type() != per_column) {
    return Refuse("norm", operands, "it takes floats, with a scale and bias for each last index");
  }
  TensorType statistics = x.type();
  statistics.shape.back() = 2;
  return Emit(std::make_shared<NormOp>(normalization), operands, {x.type(), statistics})[0];
}

}  // namespace

Value LayerNorm(Value x, Value scale, Value bias, double epsilon) {
  return Normalize(bias.valid() ? std::vector{x, scale, bias} : std::vector{x, scale},
                   {static_cast<float>(epsilon), true});
}

Value RmsNorm(Value x, Value scale, double epsilon) {
  return Normalize({x, scale}, {static_cast<float>(epsilon), false});
}

}  // namespace pipeshard
