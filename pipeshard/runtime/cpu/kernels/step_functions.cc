#include "pipeshard/runtime/cpu/kernels/step_functions.h"

#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/float16.h"
#include "pipeshard/base/random.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/step_functions.cc"
#include "hwy/foreach_target.h"

#include "hwy/contrib/math/math-inl.h"
#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Highway's Log, Expm1 and Tanh hold only for finite arguments within their ranges. The last two
// convert theirs to an integer, which is undefined for NaN.
HWY_INLINE Vector Logarithm(Vector x) {
  Vector y = hn::IfThenElse(hn::IsFinite(x), hn::Log(Floats(), x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0)), hn::NaN(Floats()), y);
}

HWY_INLINE Vector LogarithmOfOnePlus(Vector x) {
  return hn::IfThenElse(hn::Lt(hn::Abs(x), Splat(0.5F)), hn::Log1p(Floats(), Clamp(x, -0.5F, 0.5F)),
                        Logarithm(hn::Add(x, Splat(1))));
}

HWY_INLINE Vector ExponentialMinusOne(Vector x) {
  const auto is_small = hn::Lt(hn::Abs(x), Splat(1));
  return hn::IfThenElse(is_small, hn::Expm1(Floats(), hn::IfThenElseZero(is_small, x)),
                        hn::Sub(Exponential(x), Splat(1)));
}

HWY_INLINE Vector HyperbolicTangent(Vector x) {
  const auto is_nan = hn::IsNaN(x);
  const Vector number = hn::IfThenZeroElse(is_nan, x);
  return hn::IfThenElse(is_nan, x, hn::Tanh(Floats(), Clamp(number, -20, 20)));
}

HWY_INLINE Vector Sigmoid(Vector x) {
  return hn::Div(Splat(1), hn::Add(Splat(1), Exponential(hn::Neg(x))));
}

// A rational fit, within 5e-7. Past the limit the result is exactly 1 or -1.
HWY_INLINE Vector ErrorFunction(Vector x) {
  const Vector square = hn::Mul(x, x);
  const Vector above = Polynomial(square, 1.12837915F, 0.190407405F, 0.0527488519F, 0.0037656587F,
                                  0.000284883917F, 2.05008321e-06F);
  const Vector below = Polynomial(square, 1.0F, 0.50207691F, 0.114109504F, 0.0149692996F,
                                  0.00116254612F, 3.80917355e-05F);
  return hn::IfThenElse(hn::Gt(hn::Abs(x), Splat(3.92F)), hn::CopySign(Splat(1), x),
                        hn::Div(hn::Mul(x, above), below));
}

template <typename T>
HWY_INLINE const T* As(const std::byte* block) {
  return reinterpret_cast<const T*>(block);
}

// Applies a function of one or two vectors.
template <typename Function>
void OverVectors(const std::byte* first, const std::byte* second, const std::byte* /*third*/,
                 std::byte* result, int64_t count) {
  auto* y = reinterpret_cast<float*>(result);
  ForEachVector(count, [=](auto at) HWY_ATTR {
    if constexpr (std::is_invocable_v<Function, Vector>) {
      at.Store(Function()(at.Load(As<float>(first))), y);
    } else {
      at.Store(Function()(at.Load(As<float>(first)), at.Load(As<float>(second))), y);
    }
  });
}

// Applies a function of one or two elements. The compiler vectorizes those that allow it.
template <typename Operand, typename Result, typename Function>
void OverElements(const std::byte* first, const std::byte* second, const std::byte* /*third*/,
                  std::byte* result, int64_t count) {
  auto* y = reinterpret_cast<Result*>(result);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_invocable_v<Function, Operand>) {
      y[i] = static_cast<Result>(Function()(As<Operand>(first)[i]));
    } else {
      y[i] = static_cast<Result>(Function()(As<Operand>(first)[i], As<Operand>(second)[i]));
    }
  }
}

template <typename T>
void Select(const std::byte* first, const std::byte* second, const std::byte* third,
            std::byte* result, int64_t count) {
  auto* y = reinterpret_cast<T*>(result);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T if_true = As<T>(second)[i];
    const T if_false = As<T>(third)[i];
    y[i] = As<uint8_t>(first)[i] != 0 ? if_true : if_false;
  }
}

template <typename Function, int kScalar>
void WithScalar(const std::byte* first, const std::byte* second, const std::byte* /*third*/,
                std::byte* result, int64_t count) {
  const Vector scalar = Splat(*As<float>(kScalar == 0 ? first : second));
  const auto* block = As<float>(kScalar == 0 ? second : first);
  auto* y = reinterpret_cast<float*>(result);
  ForEachVector(count, [=](auto at) HWY_ATTR {
    const Vector x = at.Load(block);
    at.Store(kScalar == 0 ? Function()(scalar, x) : Function()(x, scalar), y);
  });
}

void SelectAllFloats(const std::byte* first, const std::byte* second, const std::byte* third,
                     std::byte* result, int64_t count) {
  const std::byte* chosen = *As<uint8_t>(first) != 0 ? second : third;
  if (chosen != result) std::memcpy(result, chosen, count * sizeof(float));
}

// Each turns an expression of x, or of x and y, into a StepFunction.
#define PIPESHARD_UNARY(expression) OfVectors([](Vector x) HWY_ATTR { return expression; })
#define PIPESHARD_BINARY(expression) \
  OfVectors([](Vector x, Vector y) HWY_ATTR { return expression; })

template <typename Function>
StepFunction OfVectors(Function /*function*/) {
  return &OverVectors<Function>;
}

template <typename Operand, typename Result = Operand, typename Function>
StepFunction OfElements(Function /*function*/) {
  return &OverElements<Operand, Result, Function>;
}

template <typename T>
StepFunction FindCast(proto::ElementType result) {
  if (result == proto::BOOL) return OfElements<T, uint8_t>([](T x) { return x != 0; });
  if (result == proto::FLOAT32) return OfElements<T, float>([](T x) { return x; });
  if constexpr (std::is_same_v<T, float>) {
    return OfElements<T, int64_t>([](T x) { return SaturateToInt64(x); });
  } else {
    return OfElements<T, int64_t>([](T x) { return x; });
  }
}

// The functions that every type has.
template <typename T>
StepFunction FindCommon(proto::Function function, proto::ElementType result) {
  // clang-format off
  switch (function) {
    case proto::FN_CAST: return FindCast<T>(result);
    case proto::FN_MAX: return OfElements<T>([](T x, T y) { return std::max(x, y); });
    case proto::FN_MIN: return OfElements<T>([](T x, T y) { return std::min(x, y); });
    case proto::FN_EQUAL: return OfElements<T, uint8_t>([](T x, T y) { return x == y; });
    case proto::FN_LESS: return OfElements<T, uint8_t>([](T x, T y) { return x < y; });
    case proto::FN_LESS_EQUAL: return OfElements<T, uint8_t>([](T x, T y) { return x <= y; });
    case proto::FN_SELECT: return &Select<T>;
    default: CheckFailed("a function that takes these types", __FILE__, __LINE__);
  }
  // clang-format on
}

StepFunction FindForFloats(proto::Function function, proto::ElementType result) {
  // clang-format off
  switch (function) {
    case proto::FN_NEG: return PIPESHARD_UNARY(hn::Neg(x));
    case proto::FN_PEAK:
    case proto::FN_ABS: return PIPESHARD_UNARY(hn::Abs(x));
    case proto::FN_SQRT: return PIPESHARD_UNARY(hn::Sqrt(x));
    case proto::FN_EXP: return PIPESHARD_UNARY(Exponential(x));
    case proto::FN_EXPM1: return PIPESHARD_UNARY(ExponentialMinusOne(x));
    case proto::FN_LOG: return PIPESHARD_UNARY(Logarithm(x));
    case proto::FN_LOG1P: return PIPESHARD_UNARY(LogarithmOfOnePlus(x));
    case proto::FN_FLOOR: return PIPESHARD_UNARY(hn::Floor(x));
    case proto::FN_TANH: return PIPESHARD_UNARY(HyperbolicTangent(x));
    case proto::FN_SIGMOID: return PIPESHARD_UNARY(Sigmoid(x));
    case proto::FN_ERF: return PIPESHARD_UNARY(ErrorFunction(x));
    case proto::FN_ADD: return PIPESHARD_BINARY(hn::Add(x, y));
    case proto::FN_SUB: return PIPESHARD_BINARY(hn::Sub(x, y));
    case proto::FN_MUL: return PIPESHARD_BINARY(hn::Mul(x, y));
    case proto::FN_DIV: return PIPESHARD_BINARY(hn::Div(x, y));
    case proto::FN_MAX: return PIPESHARD_BINARY(MaxOrNan(x, y));
    case proto::FN_MIN: return PIPESHARD_BINARY(MinOrNan(x, y));
    // Highway's Sin and Cos stop at 39,000, which the positions in a long text exceed.
    case proto::FN_SIN: return OfElements<float>([](float x) { return std::sin(x); });
    case proto::FN_COS: return OfElements<float>([](float x) { return std::cos(x); });
    case proto::FN_POW: return OfElements<float>([](float x, float y) { return std::pow(x, y); });
    case proto::FN_REMAINDER:
      return OfElements<float>([](float x, float y) { return std::fmod(x, y); });
    case proto::FN_ROUND_TO_FLOAT16:
      return OfElements<float>([](float x) { return RoundToFloat16(x); });
    case proto::FN_ROUND_TO_BFLOAT16: return OfElements<float>([](float x) { return BFloat16(x); });
    default: return FindCommon<float>(function, result);
  }
  // clang-format on
}

StepFunction FindWithScalar(proto::Function function, proto::ElementType result, int operand) {
  if (result != proto::FLOAT32) return nullptr;
  const auto of = [operand]<typename Function>(Function /*function*/) -> StepFunction {
    return operand == 0 ? &WithScalar<Function, 0> : &WithScalar<Function, 1>;
  };
  // clang-format off
  switch (function) {
    case proto::FN_ADD: return of([](Vector x, Vector y) HWY_ATTR { return hn::Add(x, y); });
    case proto::FN_SUB: return of([](Vector x, Vector y) HWY_ATTR { return hn::Sub(x, y); });
    case proto::FN_MUL: return of([](Vector x, Vector y) HWY_ATTR { return hn::Mul(x, y); });
    case proto::FN_DIV: return of([](Vector x, Vector y) HWY_ATTR { return hn::Div(x, y); });
    case proto::FN_SELECT: return operand == 0 ? &SelectAllFloats : nullptr;
    default: return nullptr;
  }
  // clang-format on
}

#undef PIPESHARD_UNARY
#undef PIPESHARD_BINARY

int64_t Negate(int64_t x) { return static_cast<int64_t>(0 - static_cast<uint64_t>(x)); }

int64_t Divide(int64_t x, int64_t y) {
  if (y == -1) return Negate(x);  // The one quotient that can overflow.
  return y == 0 ? 0 : x / y;
}

StepFunction FindForIntegers(proto::Function function, proto::ElementType result) {
  // clang-format off
  switch (function) {
    case proto::FN_NEG: return OfElements<int64_t>([](int64_t x) { return Negate(x); });
    case proto::FN_ABS: return OfElements<int64_t>([](int64_t x) { return x < 0 ? Negate(x) : x; });
    // Unsigned, so that overflow wraps.
    case proto::FN_ADD: return OfElements<uint64_t>(std::plus<uint64_t>());
    case proto::FN_SUB: return OfElements<uint64_t>(std::minus<uint64_t>());
    case proto::FN_MUL: return OfElements<uint64_t>(std::multiplies<uint64_t>());
    case proto::FN_BIT_AND: return OfElements<uint64_t>(std::bit_and<uint64_t>());
    case proto::FN_DIV:
      return OfElements<int64_t>([](int64_t x, int64_t y) { return Divide(x, y); });
    case proto::FN_RANDOM_NORMAL:
      return OfElements<int64_t, float>([](int64_t x, int64_t y) { return RandomNormalAt(x, y); });
    case proto::FN_RANDOM_UNIFORM:
      return OfElements<int64_t, float>([](int64_t x, int64_t y) { return RandomUniformAt(x, y); });
    default: return FindCommon<int64_t>(function, result);
  }
  // clang-format on
}

StepFunction Find(proto::Function function, proto::ElementType first_operand,
                  proto::ElementType result) {
  const proto::ElementType type = function == proto::FN_SELECT ? result : first_operand;
  if (type == proto::FLOAT32) return FindForFloats(function, result);
  return type == proto::INT64 ? FindForIntegers(function, result)
                              : FindCommon<uint8_t>(function, result);
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(Find);
HWY_EXPORT(FindWithScalar);

StepFunction FindStepFunctionWithScalar(proto::Function function, proto::ElementType result,
                                        int operand) {
  return HWY_DYNAMIC_DISPATCH(FindWithScalar)(function, result, operand);
}

StepFunction FindStepFunction(proto::Function function, proto::ElementType first_operand,
                              proto::ElementType result) {
  return HWY_DYNAMIC_DISPATCH(Find)(function, first_operand, result);
}

}  // namespace pipeshard::cpu
#endif
