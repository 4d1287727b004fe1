#include "pipeshard/base/tensor.h"

#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "pipeshard/base/check.h"
#include "pipeshard/base/float8.h"
#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

static_assert(std::endian::native == std::endian::little, "files and messages are little-endian");

// A 16-bit IEEE-style float with the given number of fraction bits.
template <int kFractionBits>
struct ShortFloat {
  static constexpr int kTopExponent = (1 << (15 - kFractionBits)) - 1;
  static constexpr int kBias = kTopExponent / 2;
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kInfinity = kTopExponent * kOne;

  static ShortFloat From(double value) {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    int magnitude = std::isnan(value) ? kInfinity + kOne / 2 : kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - kBias);
      const double units = std::nearbyint(std::ldexp(std::abs(value), kFractionBits - exponent));
      magnitude = std::min((exponent + kBias - 1) * kOne + static_cast<int>(units), kInfinity);
    }
    return {static_cast<uint16_t>(sign | magnitude)};
  }

  double Widen() const {
    const int exponent = (bits & 0x7fff) / kOne;
    const int fraction = bits % kOne;
    double magnitude = std::ldexp(exponent == 0 ? fraction : fraction + kOne,
                                  std::max(exponent, 1) - kBias - kFractionBits);
    if (exponent == kTopExponent) magnitude = fraction == 0 ? INFINITY : NAN;
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

  uint16_t bits;
};

template <typename Format>
struct ByteFloat {
  static ByteFloat From(double value) { return {Format(value)}; }
  double Widen() const { return static_cast<float>(stored); }
  Format stored;
};

// A file may hold any byte where a bool belongs.
struct ByteBool {
  static ByteBool From(double value) { return {static_cast<uint8_t>(value != 0)}; }
  double Widen() const { return byte != 0 ? 1 : 0; }
  uint8_t byte;
};

template <typename To, typename From>
To ConvertElement(From value) {
  if constexpr (std::is_class_v<From>) {
    return ConvertElement<To>(value.Widen());
  } else if constexpr (std::is_class_v<To>) {
    return To::From(static_cast<double>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(SaturateToInt64(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visit` with a zero of the C++ type that stores `dtype`.
template <typename Visitor>
void VisitElementType(DType dtype, const Visitor& visit) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat32: return visit(float{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kBool: return visit(ByteBool{});
    case DType::kFloat64: return visit(double{});
    case DType::kFloat16: return visit(ShortFloat<10>{});
    case DType::kBFloat16: return visit(ShortFloat<7>{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kFloat8E4M3: return visit(ByteFloat<Float8E4M3>{});
    case DType::kFloat8E5M2: return visit(ByteFloat<Float8E5M2>{});
  }
  // clang-format on
}

template <typename T>
Tensor FromValues(TensorType type, const std::vector<T>& values) {
  Tensor tensor(std::move(type));
  PIPESHARD_CHECK(std::ssize(values) == NumElements(tensor.shape()));
  std::copy(values.begin(), values.end(), tensor.elements<T>().begin());
  return tensor;
}

}  // namespace

Tensor::Tensor(TensorType type) : type_(std::move(type)), bytes_(type_.bytes()) {}

Tensor Tensor::Floats(Shape shape, const std::vector<float>& values) {
  return FromValues({DType::kFloat32, std::move(shape)}, values);
}

Tensor Tensor::Integers(Shape shape, const std::vector<int64_t>& values) {
  return FromValues({DType::kInt64, std::move(shape)}, values);
}

Tensor Tensor::As(DType dtype) const {
  if (dtype == type_.dtype) return *this;
  Tensor result(TensorType{dtype, type_.shape});
  VisitElementType(type_.dtype, [&]<typename From>(From) {
    VisitElementType(dtype, [&]<typename To>(To) {
      const absl::Span<const From> source = elements<From>();
      std::transform(source.begin(), source.end(), result.elements<To>().begin(),
                     ConvertElement<To, From>);
    });
  });
  return result;
}

}  // namespace pipeshard
