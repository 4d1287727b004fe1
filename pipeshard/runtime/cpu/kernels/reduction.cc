// Plain loops without branches, which the compiler vectorizes once for each of Highway's targets.
// Highway's own conversions to 16-bit floats truncate.
#include "pipeshard/runtime/cpu/kernels/reduction.h"

#include <type_traits>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "pipeshard/base/check.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/reduction.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE uint32_t BitsOf(float value) { return __builtin_bit_cast(uint32_t, value); }
HWY_INLINE float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// With `?:`, the compiler would move float arithmetic into a branch and give up on the loop.
HWY_INLINE uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr uint32_t kSignBit = 0x8000'0000;
constexpr uint32_t kInfinityBits = 0x7F80'0000;

// A format says how an element is stored, and converts it to and from a type with arithmetic.
template <typename T>
struct Native {
  using Stored = T;
  static HWY_INLINE T Widen(T value) { return value; }
  static HWY_INLINE T Narrow(T value) { return value; }
};

struct Bool : Native<uint8_t> {
  static HWY_INLINE uint8_t Narrow(uint8_t value) { return value != 0 ? 1 : 0; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static HWY_INLINE float Widen(uint32_t bits) { return FloatOf(bits << 16); }
  // The low bits of a NaN are zero here, so rounding cannot carry it into another value.
  static HWY_INLINE Stored Narrow(float value) {
    const uint32_t bits = BitsOf(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr uint32_t kOverflow = (127 + 16) << 23;

  static HWY_INLINE float Widen(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + kRebias;
    const uint32_t subnormal =
        BitsOf(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
    const uint32_t wide = Select(magnitude < 0x400, subnormal, normal);
    return FloatOf(wide | Select(magnitude >= 0x7C00, kInfinityBits, 0) | (bits << 16 & kSignBit));
  }

  static HWY_INLINE Stored Narrow(float value) {
    const uint32_t magnitude = BitsOf(value) & ~kSignBit;
    // Floats from 0.5 to 1 lie as far apart as fp16's subnormals, so this addition rounds.
    const uint32_t subnormal = BitsOf(FloatOf(magnitude) + 0.5F) - BitsOf(0.5F);
    const uint32_t normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = Select(magnitude < kSmallestNormal, subnormal, normal);
    const uint32_t special = Select(magnitude > kInfinityBits, 0x7E00, 0x7C00);
    return Select(magnitude >= kOverflow, special, finite) | (BitsOf(value) & kSignBit) >> 16;
  }
};

template <ReduceOp kOp, typename T>
HWY_INLINE T Combine(T a, T b) {
  if constexpr (kOp == ReduceOp::kMin || kOp == ReduceOp::kMax) {
    const T extreme = (kOp == ReduceOp::kMin ? a < b : a > b) ? a : b;
    if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(a) ? a : extreme;
    return extreme;
  } else if constexpr (kOp >= ReduceOp::kAnd) {
    return kOp == ReduceOp::kAnd ? a & b : kOp == ReduceOp::kOr ? a | b : a ^ b;
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return static_cast<T>(Combine<kOp, std::make_unsigned_t<decltype(a * b)>>(a, b));
  } else {
    return kOp == ReduceOp::kSum ? a + b : a * b;
  }
}

template <typename Format>
HWY_INLINE auto Read(const std::byte* elements, int64_t index) {
  using Unaligned [[gnu::aligned(1), gnu::may_alias]] = typename Format::Stored;
  return Format::Widen(reinterpret_cast<const Unaligned*>(elements)[index]);
}

template <typename Format, typename T>
HWY_INLINE void Write(T value, std::byte* elements, int64_t index) {
  using Unaligned [[gnu::aligned(1), gnu::may_alias]] = typename Format::Stored;
  reinterpret_cast<Unaligned*>(elements)[index] = Format::Narrow(value);
}

template <typename Format, ReduceOp kOp>
void ReduceLoop(const std::byte* first, const std::byte* second, std::byte* result, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    Write<Format>(Combine<kOp>(Read<Format>(first, i), Read<Format>(second, i)), result, i);
  }
}

template <typename Format>
void DivideLoop(Format /*format*/, std::byte* values, int64_t count, int divisor) {
  using T = decltype(Read<Format>(values, 0));
  // A double divides integers of up to 32 bits exactly, and has vector instructions for it.
  using Wide = std::conditional_t<std::is_integral_v<T> && sizeof(T) <= 4, double, T>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const Wide quotient = static_cast<Wide>(Read<Format>(values, i)) / static_cast<Wide>(divisor);
    Write<Format>(static_cast<T>(quotient), values, i);
  }
}

template <typename Format>
auto LoopFor(Format /*format*/, ReduceOp op) {
  if (op == ReduceOp::kProduct) return &ReduceLoop<Format, ReduceOp::kProduct>;
  if (op == ReduceOp::kMin) return &ReduceLoop<Format, ReduceOp::kMin>;
  if (op == ReduceOp::kMax) return &ReduceLoop<Format, ReduceOp::kMax>;
  return &ReduceLoop<Format, ReduceOp::kSum>;
}

// Returns whether `dtype` has a format.
template <typename Visit>
bool WithFormat(DType dtype, const Visit& visit) {
  const auto visit_if = [&](DType match, auto format) {
    if (dtype == match) visit(format);
    return dtype == match;
  };
  return visit_if(DType::kFloat32, Native<float>()) ||
         visit_if(DType::kFloat64, Native<double>()) || visit_if(DType::kBFloat16, BFloat16()) ||
         visit_if(DType::kFloat16, Float16()) || visit_if(DType::kInt32, Native<int32_t>()) ||
         visit_if(DType::kInt64, Native<int64_t>()) || visit_if(DType::kUInt8, Native<uint8_t>()) ||
         visit_if(DType::kInt16, Native<int16_t>()) || visit_if(DType::kInt8, Native<int8_t>()) ||
         visit_if(DType::kBool, Bool());
}

bool HasFormat(DType dtype) {
  return WithFormat(dtype, [](auto /*format*/) {});
}

void ReduceAny(DType dtype, ReduceOp op, const std::byte* first, const std::byte* second,
               std::byte* result, int64_t count) {
  if (op >= ReduceOp::kAnd) {
    using Bytes = Native<uint8_t>;
    const auto loop = op == ReduceOp::kAnd  ? &ReduceLoop<Bytes, ReduceOp::kAnd>
                      : op == ReduceOp::kOr ? &ReduceLoop<Bytes, ReduceOp::kOr>
                                            : &ReduceLoop<Bytes, ReduceOp::kXor>;
    return loop(first, second, result, count * SizeOf(dtype));
  }
  const bool known =
      WithFormat(dtype, [&](auto format) { LoopFor(format, op)(first, second, result, count); });
  PIPESHARD_CHECK(known);
}

void DivideAny(DType dtype, std::byte* values, int64_t count, int divisor) {
  const bool known =
      WithFormat(dtype, [&](auto format) { DivideLoop(format, values, count, divisor); });
  PIPESHARD_CHECK(known);
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard {
namespace cpu {

HWY_EXPORT(HasFormat);
HWY_EXPORT(ReduceAny);
HWY_EXPORT(DivideAny);

}  // namespace cpu

namespace {

// A device's thread flushes denormals and others do not, yet all ranks must get the same bits.
class KeepDenormals {
#if defined(__x86_64__)
 public:
  KeepDenormals() { _mm_setcsr(saved_ & ~kFlushBits); }
  ~KeepDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushBits = 0x8040;
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

bool IsReducible(DType dtype) { return HWY_DYNAMIC_DISPATCH(cpu::HasFormat)(dtype); }

void ReduceElements(DType dtype, ReduceOp op, const std::byte* first, const std::byte* second,
                    std::byte* result, int64_t count) {
  [[maybe_unused]] const KeepDenormals keep;
  HWY_DYNAMIC_DISPATCH(cpu::ReduceAny)(dtype, op, first, second, result, count);
}

void DivideElements(DType dtype, std::byte* values, int64_t count, int divisor) {
  PIPESHARD_CHECK(divisor > 0);
  [[maybe_unused]] const KeepDenormals keep;
  HWY_DYNAMIC_DISPATCH(cpu::DivideAny)(dtype, values, count, divisor);
}

}  // namespace pipeshard
#endif
