// Reductions, running sums and softmax.
#include <bit>
#include <cmath>

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::aten {
namespace {

constexpr int kExactBits = 24;  // Of a whole number in a float32.

// A tensor without axes gets one, which PyTorch lets 0 and -1 name.
Value WithAnAxis(Value x) { return WithRank(x, 1); }

AxisList ReducedAxes(Translation& call, Value x) {
  const AxisList axes = call.AxesOf("dim", x.rank());
  return axes.empty() ? Axes(x.rank()) : axes;
}

int64_t CountOf(Value x, const AxisList& axes) {
  int64_t count = 1;
  for (const int axis : axes) count *= x.dim(axis);
  return count;
}

// Only floats can be summed over the devices and microbatches that share the rows. So integers are
// summed along the first axis in digits, which are short enough to stay exact.
Value SumOfRows(Value x) {
  const int bits = kExactBits - static_cast<int>(std::bit_width(static_cast<uint64_t>(x.dim(0))));
  if (bits < 8) return Total(x, {0});
  const Value base = ScalarLike(x, std::exp2(bits));
  std::vector<Value> digits;
  for (int taken = 0; taken < 64; taken += bits) {
    digits.push_back(Cast(Sum(Cast(Remainder(x, base), DType::kFloat32), {0}), DType::kInt64));
    x = x / base;
  }
  Value sum = digits.back();
  for (auto digit = digits.rbegin() + 1; digit != digits.rend(); ++digit) sum = sum * base + *digit;
  return sum;
}

Value TranslateSum(Translation& call) {
  Value x = WithAnAxis(call.Self());
  AxisList axes = ReducedAxes(call, x);
  if (IsFloat(call.dtype()) || (x.dtype() == DType::kBool && CountOf(x, axes) <= 1 << kExactBits)) {
    return Sum(Cast(x, DType::kFloat32), axes);
  }
  const bool sums_rows = std::erase(axes, 0) > 0;
  x = Total(Cast(x, DType::kInt64), axes);
  return sums_rows ? SumOfRows(x) : x;
}

Translator Reducing(Reducer reduce) {
  return [=](Translation& call) {
    const Value x = WithAnAxis(call.As("self", call.dtype()));
    return reduce(x, ReducedAxes(call, x));
  };
}

Value AnyOf(Value x, const AxisList& axes) {
  return IsPositive(Sum(Cast(Cast(x, DType::kBool), DType::kFloat32), axes));
}

Value AllOf(Value x, const AxisList& axes) { return Not(AnyOf(Not(x), axes)); }

// max and min are three ops each: of two tensors, along an axis, and over all.
Translator Extreme(Reducer extreme, Value (*of_two)(Value, Value)) {
  return [=](Translation& call) {
    const Value x = call.As("self", call.dtype());
    if (call.Has("other")) return of_two(x, call.As("other", call.dtype()));
    if (!call.Has("dim")) return extreme(x, Axes(x.rank()));
    const int axis = call.Axis("dim", x.rank());
    call.AddResult(Locate(WithAnAxis(x), extreme, axis, /*last=*/false));
    return FirstExtreme(WithAnAxis(x), extreme, axis);
  };
}

Translator Locating(Reducer extreme) {
  return [=](Translation& call) {
    const Value x = call.Has("dim") ? WithAnAxis(call.Self()) : Reshape(call.Self(), {-1});
    return Locate(x, extreme, call.Axis("dim", x.rank()), /*last=*/false);
  };
}

// std(unbiased) is the older form of a correction.
Value Variance(Translation& call) {
  const Value x = WithAnAxis(call.Self());
  const AxisList axes = ReducedAxes(call, x);
  const double correction = call.Number("correction", call.Number("unbiased", 1));
  const Value centered = x - Mean(x, axes);
  const double freedom = std::max(static_cast<double>(CountOf(x, axes)) - correction, 0.0);
  return Sum(centered * centered, axes) / ScalarLike(x, freedom);
}

Value TranslateVarianceAndMean(Translation& call) {
  const Value x = WithAnAxis(call.Self());
  call.AddResult(Mean(x, ReducedAxes(call, x)));
  return call.op() == "std_mean" ? SafeSqrt(Variance(call)) : Variance(call);
}

Value TranslateVectorNorm(Translation& call) {
  const Value x = WithAnAxis(call.Self());
  const AxisList axes = ReducedAxes(call, x);
  const double order = call.Number("ord", 2);
  if (order == 2) return Length(x, axes);
  if (order == 1) return Sum(Abs(x), axes);
  if (order == 0) return Sum(Cast(Cast(x, DType::kBool), DType::kFloat32), axes);
  if (std::isinf(order)) return (order > 0 ? Largest : Smallest)(Abs(x), axes);
  // Zeros stay out of the powers, whose gradient they would make infinite.
  const auto power = [&](Value base, double exponent) {
    const Value is_zero = Not(base);
    return Select(is_zero, ScalarLike(x, std::pow(0, exponent)),
                  Pow(Select(is_zero, ScalarLike(x, 1), base), ScalarLike(x, exponent)));
  };
  return power(Sum(power(Abs(x), order), axes), 1 / order);
}

Translator AlongAxis(Value (*function)(Value)) {
  return [=](Translation& call) {
    call.Ignore("half_to_float");
    const Value x = WithAnAxis(call.As("self", DType::kFloat32));
    const int axis = call.Axis("dim", x.rank());
    return SwapAxes(function(SwapAxes(x, axis, -1)), axis, -1);
  };
}

Value TranslateRunningSum(Translation& call) {
  const Value x = WithAnAxis(call.As("self", call.dtype()));
  return CumSum(x, call.Axis("dim", x.rank()), /*reverse=*/false);
}

// Each step combines every element with the one that lies twice as far before it as in the last.
template <typename Combine>
Value Running(Value x, int axis, const Combine& combine) {
  const int64_t size = x.dim(axis);
  for (int64_t shift = 1; shift < size; shift *= 2) {
    const Value later = combine(Slice(x, axis, 0, size - shift), Slice(x, axis, shift, size));
    x = Concat({Slice(x, axis, 0, shift), later}, axis);
  }
  return x;
}

Translator RunningWith(Value (*combine)(Value, Value)) {
  return [=](Translation& call) {
    const Value x = WithAnAxis(call.As("self", call.dtype()));
    return Running(x, call.Axis("dim", x.rank()), combine);
  };
}

// Of equal extremes the last counts, and so does any NaN.
Translator RunningExtreme(Value (*of_two)(Value, Value)) {
  return [=](Translation& call) {
    const Value x = WithAnAxis(call.Self());
    const int axis = call.Axis("dim", x.rank());
    const Value is_new = Maximum(Equal(x, Running(Detach(x), axis, of_two)), Not(Equal(x, x)));
    const Value places =
        Running(Cast(is_new, DType::kInt64) * Positions(call.module(), x.dim(axis), axis, x.rank()),
                axis, Maximum);
    call.AddResult(places);
    return GatherElements(x, places, axis, /*wrap_negative=*/false);
  };
}

}  // namespace

OpTable ReductionOps() {
  return {
      {"sum", TranslateSum},
      {"mean", Reducing(Mean)},
      {"prod", Reducing(ProductOver)},
      {"amax", Reducing(Largest)},
      {"amin", Reducing(Smallest)},
      {"any", Reducing(AnyOf)},
      {"all", Reducing(AllOf)},
      {"logsumexp", Reducing(LogSumExp)},
      {"max", Extreme(Largest, Maximum)},
      {"min", Extreme(Smallest, Minimum)},
      {"argmax", Locating(Largest)},
      {"argmin", Locating(Smallest)},
      {"var", Variance},
      {"std", [](Translation& call) { return SafeSqrt(Variance(call)); }},
      {"var_mean", TranslateVarianceAndMean},
      {"std_mean", TranslateVarianceAndMean},
      {"linalg_vector_norm", TranslateVectorNorm},
      {"cumsum", TranslateRunningSum},
      {"cumprod", RunningWith(pipeshard::operator*)},
      {"logcumsumexp", RunningWith(LogAddExp)},
      {"cummax", RunningExtreme(Maximum)},
      {"cummin", RunningExtreme(Minimum)},
      {"softmax", AlongAxis(Softmax)},
      {"_softmax", AlongAxis(Softmax)},
      {"log_softmax", AlongAxis(LogSoftmax)},
      {"_log_softmax", AlongAxis(LogSoftmax)},
  };
}

}  // namespace pipeshard::aten
