#include "pipeshard/plan/kernels/bounds.h"

#include <algorithm>
#include <functional>

#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/float16.h"

namespace pipeshard {
namespace {

Bounds Truth(bool always, bool never) { return {always ? 1.0 : 0.0, never ? 0.0 : 1.0}; }

// For a function that is monotonic in each operand.
template <typename Function>
Bounds AtCorners(Bounds a, Bounds b, const Function& function) {
  if (std::isnan(a.low) || std::isnan(b.low)) return kUnknownBounds;
  Bounds result = kEmptyBounds;
  for (double x : {a.low, a.high}) {
    for (double y : {b.low, b.high}) result = Union(result, {function(x, y), function(x, y)});
  }
  return result;
}

bool MayBeZeroTimesInfinity(Bounds a, Bounds b) {
  const auto has_zero = [](Bounds x) { return x.low <= 0 && x.high >= 0; };
  const auto has_infinity = [](Bounds x) { return std::isinf(x.low) || std::isinf(x.high); };
  return (has_zero(a) && has_infinity(b)) || (has_zero(b) && has_infinity(a));
}

Bounds ExactBounds(proto::Function function, DType dtype, const std::array<Bounds, 3>& operands) {
  const auto [a, b, c] = operands;
  switch (function) {
    case proto::FN_CAST:
      if (dtype == DType::kBool) return Truth(a.low > 0 || a.high < 0, a.IsExactly(0));
      return dtype == DType::kInt64 ? Bounds{std::trunc(a.low), std::trunc(a.high)} : a;
    case proto::FN_ROUND_TO_FLOAT16:
      return AtCorners(a, a, [](float x, float /*same*/) { return RoundToFloat16(x); });
    case proto::FN_ROUND_TO_BFLOAT16:
      return AtCorners(a, a,
                       [](float x, float /*same*/) { return static_cast<float>(BFloat16(x)); });
    case proto::FN_NEG:
      return {-a.high, -a.low};
    case proto::FN_ADD:
      return AtCorners(a, b, std::plus());
    case proto::FN_SUB:
      return AtCorners(a, b, std::minus());
    case proto::FN_MUL:
      return MayBeZeroTimesInfinity(a, b) ? kUnknownBounds : AtCorners(a, b, std::multiplies());
    case proto::FN_DIV: {
      const auto divide = [dtype](double x, double y) {
        return dtype == DType::kInt64 ? std::trunc(x / y) : x / y;
      };
      return b.low > 0 || b.high < 0 ? AtCorners(a, b, divide) : kUnknownBounds;
    }
    case proto::FN_FLOOR:
      return {std::floor(a.low), std::floor(a.high)};
    case proto::FN_ABS:
      if (std::isnan(a.low)) return a;
      return {std::max({a.low, -a.high, 0.0}), std::max(-a.low, a.high)};
    case proto::FN_MAX:
      return AtCorners(a, b, [](double x, double y) { return std::max(x, y); });
    case proto::FN_MIN:
      return AtCorners(a, b, [](double x, double y) { return std::min(x, y); });
    case proto::FN_EQUAL:
      return Truth(a.IsExactly(b.low) && b.IsExactly(b.low), a.high < b.low || b.high < a.low);
    case proto::FN_LESS:
      return Truth(a.high < b.low, a.low >= b.high);
    case proto::FN_LESS_EQUAL:
      return Truth(a.high <= b.low, a.low > b.high);
    case proto::FN_SELECT:
      if (a.IsExactly(1)) return b;
      return a.IsExactly(0) ? c : Union(b, c);
    default:
      return kUnknownBounds;
  }
}

}  // namespace

Bounds Union(Bounds a, Bounds b) {
  if (std::isnan(a.low) || std::isnan(a.high) || std::isnan(b.low) || std::isnan(b.high)) {
    return kUnknownBounds;
  }
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

Bounds StoredAs(DType dtype, Bounds bounds) {
  constexpr double kExactIntegers = 0x1p52;
  if (dtype == DType::kBool) return std::isnan(bounds.low) ? Bounds{0, 1} : bounds;
  if (dtype != DType::kInt64)
    return {static_cast<float>(bounds.low), static_cast<float>(bounds.high)};
  return bounds.low > -kExactIntegers && bounds.high < kExactIntegers ? bounds : kUnknownBounds;
}

Bounds BoundsOf(proto::Function function, DType dtype, const std::array<Bounds, 3>& operands) {
  return StoredAs(dtype, ExactBounds(function, dtype, operands));
}

}  // namespace pipeshard
