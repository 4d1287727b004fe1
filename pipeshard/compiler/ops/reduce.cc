// Reductions and running sums.
#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// [before the axes, the axes, after them].
Shape AroundAxes(const Shape& shape, int begin, int end) {
  const absl::Span<const int64_t> dims = shape;
  return {NumElements(dims.first(begin)), NumElements(dims.subspan(begin, end - begin)),
          NumElements(dims.subspan(end))};
}

class ReduceOp : public OpWith<Reduction> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return absl::StrCat("reduce_", absl::AsciiStrToLower(proto::Reduce::Kind_Name(kind())), "(",
                        attributes().begin, ":", attributes().end, ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern = Letters(types.results[0].shape.size());
    FactorRule rule = FactorRule::FromPatterns(types, {pattern}, {pattern});
    for (FactorRule::Factor& factor : rule.factors) {
      if (takes_max()) factor.reduction = Partial::Kind::kMax;
    }
    return rule;
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    const Value x = request.operands[0];
    if (kind() == proto::Reduce::SUM) return Broadcast(request.gradient, x.shape());
    if (kind() == proto::Reduce::SUM_OF_SQUARES) return x * (request.gradient * 2);
    const Value largest = request.results[0];
    const Value winners =
        Cast(Equal(kind() == proto::Reduce::MAX ? x : Abs(x), largest), x.dtype());
    const Value shares = winners * (request.gradient / SumTo(winners, largest.shape()));
    if (kind() == proto::Reduce::MAX) return shares;
    return Select(Less(x, ScalarLike(x, 0)), -shares, shares);
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    if (kind() == proto::Reduce::MAX) std::ranges::fill(results[0].values, -INFINITY);
    const auto targets = Strided::Dense(results[0].type).BroadcastTo(x.type.shape).Positions();
    for (int64_t i = 0; i < x.size(); ++i) {
      double& total = results[0][targets[i]];
      if (takes_max()) {
        const double term = kind() == proto::Reduce::MAX ? x[i] : std::abs(x[i]);
        total = std::isnan(term) ? term : std::max(total, term);
      } else {
        total += kind() == proto::Reduce::SUM ? x[i] : x[i] * x[i];
      }
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Shape shape = AroundAxes(emitter.operand_shape(0), attributes().begin, attributes().end);
    proto::Kernel kernel;
    kernel.mutable_reduce()->set_kind(kind());
    emitter.Emit(kernel, {emitter.DenseOperand(0, shape)},
                 {emitter.Result(0, {shape[0], shape[2]})});
  }

  bool CanAccumulate() const override { return !takes_max(); }

 private:
  proto::Reduce::Kind kind() const { return attributes().kind; }
  bool takes_max() const {
    return kind() == proto::Reduce::MAX || kind() == proto::Reduce::MAX_ABS;
  }
};

struct RunningSum {
  int axis;
  bool reverse;
};

class CumSumOp : public OpWith<RunningSum> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return absl::StrCat("cumsum(axis=", attributes().axis,
                        attributes().reverse ? ",reverse)" : ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern = Letters(types.results[0].shape.size(), attributes().axis);
    return FactorRule::FromPatterns(types, {pattern}, {pattern});
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return CumSum(request.gradient, attributes().axis, !attributes().reverse);
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const auto [axis, reverse] = attributes();
    const Shape shape = AroundAxes(operands[0]->type.shape, axis, axis + 1);
    Array& sums = results[0];
    for (int64_t count = 0; count < sums.size(); ++count) {
      const int64_t i = reverse ? sums.size() - 1 - count : count;
      const bool starts_run = count / shape[2] % shape[1] == 0;
      sums[i] = (*operands[0])[i] + (starts_run ? 0 : sums[reverse ? i + shape[2] : i - shape[2]]);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const auto [axis, reverse] = attributes();
    const Shape shape = AroundAxes(emitter.operand_shape(0), axis, axis + 1);
    proto::Kernel kernel;
    kernel.mutable_scan()->set_reverse(reverse);
    emitter.Emit(kernel, {emitter.DenseOperand(0, shape)}, {emitter.Result(0, shape)});
  }
};

Value ReduceRange(Value x, const Reduction& reduction) {
  Shape shape = x.shape();
  std::fill(shape.begin() + reduction.begin, shape.begin() + reduction.end, 1);
  return Emit<ReduceOp>(reduction, {x}, {DType::kFloat32, shape});
}

}  // namespace

Value Reduce(Value x, proto::Reduce::Kind kind, const std::vector<int>& axes) {
  if (x.dtype() != DType::kFloat32) return Refuse("reduce", {x}, "it takes floats");
  std::vector<bool> reduced(x.rank());
  for (int axis : axes) {
    const std::optional<int> resolved = ResolveAxis("reduce", x, axis);
    if (!resolved) return {};
    reduced[*resolved] = true;
  }
  // One op for each run of axes. The innermost go first, so that a sum over rows comes last.
  for (int end = x.rank(); end > 0 && x.valid(); --end) {
    if (!reduced[end - 1] || x.dim(end - 1) == 1) continue;
    int begin = end - 1;
    while (begin > 0 && (reduced[begin - 1] || x.dim(begin - 1) == 1)) --begin;
    x = ReduceRange(x, {kind, begin, end});
  }
  return x;
}

Value Sum(Value x, const std::vector<int>& axes) { return Reduce(x, proto::Reduce::SUM, axes); }

Value Mean(Value x, const std::vector<int>& axes) {
  const Value sum = Sum(x, axes);
  return sum * (static_cast<double>(NumElements(sum.shape())) /
                static_cast<double>(NumElements(x.shape())));
}

Value SumAll(Value x) { return Reshape(Sum(x, Axes(x.rank())), {}); }

Value SumOfSquares(Value x) { return ReduceRange(x, {proto::Reduce::SUM_OF_SQUARES, 0, x.rank()}); }

Value SumTo(Value x, const Shape& shape) {
  std::vector<int> axes;
  for (int axis = -x.rank(); axis < 0; ++axis) {
    if (-axis > std::ssize(shape) || shape[shape.size() + axis] == 1) axes.push_back(axis);
  }
  return Reshape(Sum(x, axes), shape);
}

Value CumSum(Value x, int axis, bool reverse) {
  const std::optional<int> resolved = ResolveAxis("cumsum", x, axis);
  if (!resolved) return {};
  if (x.dtype() == DType::kBool) return Refuse("cumsum", {x}, "it takes numbers");
  return Emit<CumSumOp>(RunningSum{*resolved, reverse}, {x}, x.type());
}

}  // namespace pipeshard
