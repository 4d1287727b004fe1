#include "pipeshard/compiler/layers/inverse_angles.h"

#include <numbers>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

using std::numbers::pi;

Value HasSignBit(Value x) { return Maximum(IsNegative(x), IsNegative(Reciprocal(x))); }

// Within 0.004.
Value RoughAngle(Value y, Value x) {
  const Value larger = Maximum(Abs(x), Abs(y));
  const Value ratio = Minimum(Abs(x), Abs(y)) / Select(Not(larger), ScalarLike(x, 1), larger);
  Value angle = ratio * (ratio * -0.273 + (pi / 4 + 0.273));
  angle = Select(Less(Abs(x), Abs(y)), -angle + pi / 2, angle);
  angle = Select(HasSignBit(x), -angle + pi, angle);
  return Select(HasSignBit(y), -angle, angle);
}

Value OtherLeg(Value x) { return Sqrt((-x + 1) * (x + 1)); }

}  // namespace

// The point is turned back by a rough angle, and a series gives the rest, and the gradient.
Value Atan2(Value y, Value x) {
  const Value limit = ScalarLike(x, 1e38);
  y = Clamp(y, -limit, limit);
  x = Clamp(x, -limit, limit);
  const Value rough = RoughAngle(Detach(y), Detach(x));
  const Value across = y * Cos(rough) - x * Sin(rough);
  const Value along = x * Cos(rough) + y * Sin(rough);
  const Value tangent = across / Select(Not(along), ScalarLike(x, INFINITY), along);
  return rough + (tangent - tangent * tangent * tangent * (1.0 / 3));
}

Value Atan(Value x) { return Atan2(x, ScalarLike(x, 1)); }
Value Asin(Value x) { return Atan2(x, OtherLeg(x)); }
Value Acos(Value x) { return Atan2(OtherLeg(x), x); }

// Beyond the limit, where a square would overflow, it grows as the logarithm does.
Value Asinh(Value x) {
  const Value sign = Select(IsNegative(x), ScalarLike(x, -1), ScalarLike(x, 1));
  const Value limit = ScalarLike(x, 0x1p40);
  const Value size = Minimum(x * sign, limit);
  const Value beyond = Log(Maximum(x * sign, limit) / limit);
  return sign * (Log1p(size + size * size / (Sqrt(size * size + 1) + 1)) + beyond);
}

Value Acosh(Value x) { return Log1p(Sqrt((x + -1) * 0.5) + (Sqrt((x + 1) * 0.5) + -1)) * 2; }

}  // namespace pipeshard
