#include "pipeshard/runtime/cpu/kernels/common/matrix.h"

#include <bit>
#include <type_traits>
#include <utility>

#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/common/matrix.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

using Halves = hn::Rebind<uint16_t, Floats>;
using Bytes = hn::Rebind<uint8_t, Floats>;
using Bits = hn::RebindToUnsigned<Floats>;
using Integers = hn::RebindToSigned<Floats>;

HWY_INLINE Vector LoadAny(const float* from) { return Load(from); }
HWY_INLINE Vector LoadAny(const BFloat16* from) {
  const auto halves = hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Bits(), halves)));
}

HWY_INLINE void StoreAny(Vector value, float* to) { Store(value, to); }
// Rounds as BFloat16 does. Highway's own conversion truncates.
HWY_INLINE void StoreAny(Vector value, BFloat16* to) {
  const auto bits = hn::BitCast(Bits(), value);
  const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Bits(), 1));
  const auto rounded = hn::IfThenElse(
      hn::RebindMask(Bits(), hn::IsNaN(value)), hn::Or(bits, hn::Set(Bits(), BFloat16::kQuietBit)),
      hn::Add(bits, hn::Add(is_odd, hn::Set(Bits(), BFloat16::kJustUnderHalf))));
  const auto upper = hn::BitCast(Integers(), hn::ShiftRight<16>(rounded));
  hn::StoreU(hn::DemoteTo(Halves(), upper), Halves(), reinterpret_cast<uint16_t*>(to));
}

// These two take the steps of Float8's own conversions.
template <int kFractionBits>
HWY_INLINE Vector LoadAny(const Float8<kFractionBits>* from) {
  using Format = Float8<kFractionBits>;
  const auto bits =
      hn::PromoteTo(Bits(), hn::LoadU(Bytes(), reinterpret_cast<const uint8_t*>(from)));
  const auto code = hn::And(bits, hn::Set(Bits(), Format::kSignBit - 1));
  const Vector normal =
      hn::BitCast(Floats(), hn::Add(hn::ShiftLeft<23 - kFractionBits>(code),
                                    hn::Set(Bits(), (127 - Format::kBias) << 23)));
  const Vector subnormal = hn::Mul(hn::ConvertTo(Floats(), hn::BitCast(Integers(), code)),
                                   Splat(Format::kSmallestNormal / Format::kOne));
  Vector magnitude =
      hn::IfThenElse(hn::Lt(normal, Splat(Format::kSmallestNormal)), subnormal, normal);
  // With every bit of the exponent set, a fraction of 0 is infinity and any other is NaN.
  magnitude = hn::IfThenElse(hn::Gt(normal, Splat(Format::kLargest)),
                             hn::Or(normal, Splat(kInfinity)), magnitude);
  return hn::Or(magnitude, hn::BitCast(Floats(), hn::ShiftLeft<24>(hn::Xor(bits, code))));
}

template <int kFractionBits>
HWY_INLINE void StoreAny(Vector value, Float8<kFractionBits>* to) {
  using Format = Float8<kFractionBits>;
  constexpr int kDropped = 23 - kFractionBits;
  const auto bits_of = [](Vector x) HWY_ATTR { return hn::BitCast(Bits(), x); };
  const Vector magnitude = hn::Min(hn::Abs(value), Splat(Format::kLargest));
  const auto is_odd = hn::And(hn::ShiftRight<kDropped>(bits_of(magnitude)), hn::Set(Bits(), 1));
  const auto rounded =
      hn::Add(bits_of(magnitude), hn::Add(is_odd, hn::Set(Bits(), (1 << (kDropped - 1)) - 1)));
  const auto normal = hn::Sub(hn::ShiftRight<kDropped>(rounded),
                              hn::Set(Bits(), (127 - Format::kBias) << kFractionBits));
  const Vector rounder = Splat(Format::kSmallestNormal * (1 << kDropped));
  const auto subnormal = hn::Sub(bits_of(hn::Add(magnitude, rounder)), bits_of(rounder));
  auto code = hn::IfThenElse(
      hn::RebindMask(Bits(), hn::Lt(magnitude, Splat(Format::kSmallestNormal))), subnormal, normal);
  code =
      hn::IfThenElse(hn::RebindMask(Bits(), hn::IsNaN(value)), hn::Set(Bits(), Format::kNan), code);
  const auto sign = hn::And(hn::ShiftRight<24>(bits_of(value)), hn::Set(Bits(), Format::kSignBit));
  hn::StoreU(hn::DemoteTo(Bytes(), hn::BitCast(Integers(), hn::Or(code, sign))), Bytes(),
             reinterpret_cast<uint8_t*>(to));
}

template <typename From, typename To>
HWY_INLINE void Convert(const From* source, int64_t count, To* target) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kLanes <= count; i += kLanes) StoreAny(LoadAny(source + i), target + i);
  for (; i < count; ++i) target[i] = static_cast<To>(source[i]);
}

// Rows of at least kLanes elements. The last vector of each overlaps the one before it.
template <typename From, typename To>
void CopyRows(int64_t rows, int64_t columns, const Matrix<From>& source, const Matrix<To>& target) {
  const int64_t last = columns - kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const From* from = &source(row, 0);
    To* to = &target(row, 0);
    if (source.column_stride == 0) {
      const Vector value = Splat(static_cast<float>(*from));
#pragma GCC unroll 2
      for (int64_t i = 0; i < last; i += kLanes) StoreAny(value, to + i);
      StoreAny(value, to + last);
      continue;
    }
    // The CPU's own prefetcher does not foresee the jumps between rows.
    constexpr int64_t kRowsAhead = 8;
    const From* ahead = &source(std::min(row + kRowsAhead, rows - 1), 0);
#pragma GCC unroll 2
    for (int64_t i = 0; i < last; i += kLanes) {
      __builtin_prefetch(ahead + i);
      StoreAny(LoadAny(from + i), to + i);
    }
    __builtin_prefetch(ahead + last);
    StoreAny(LoadAny(from + last), to + last);
  }
}

#if HWY_TARGET == HWY_AVX2
// AVX2 is slow to shuffle across the halves of a vector, so this crosses them only once.
HWY_INLINE void TransposeEight(std::array<Vector, kLanes>& rows) {
  std::array<Vector, kLanes> before = rows;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = hn::ConcatLowerLower(Floats(), before[i + 4], before[i]);
    rows[i + 4] = hn::ConcatUpperUpper(Floats(), before[i + 4], before[i]);
  }
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
    before = rows;
#pragma GCC unroll 4
    for (const int i : {0, 1, 4, 5}) {
      rows[i + i % 2] = hn::InterleaveLower(Floats(), before[i], before[i + 2]);
      rows[i + i % 2 + 1] = hn::InterleaveUpper(Floats(), before[i], before[i + 2]);
    }
  }
}
#endif

// Transposes a square of kLanes rows. Each round moves the lowest bit of an element's column to the
// top of its row, and the lowest bit of its row to the top of its column.
template <typename From, typename To>
HWY_INLINE void TransposeSquare(const From* source, int64_t source_stride, To* target,
                                int64_t target_stride) {
  std::array<Vector, kLanes> rows;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = LoadAny(source + i * source_stride);
#if HWY_TARGET == HWY_AVX2
  TransposeEight(rows);
#elif HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 0; round < std::countr_zero(uint64_t{kLanes}); ++round) {
    const std::array<Vector, kLanes> before = rows;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      rows[i] = hn::ConcatEven(Floats(), before[2 * i + 1], before[2 * i]);
      rows[i + kLanes / 2] = hn::ConcatOdd(Floats(), before[2 * i + 1], before[2 * i]);
    }
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) StoreAny(rows[i], target + i * target_stride);
}

// From contiguous columns to contiguous rows, of at least kLanes elements each. The last squares
// overlap their neighbours, so that all are whole.
template <typename From, typename To>
void CopyColumnsToRows(int64_t rows, int64_t columns, const Matrix<From>& source,
                       const Matrix<To>& target) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int64_t column = std::min(j, columns - kLanes);
    for (int64_t i = 0; i < rows; i += kLanes) {
      const int64_t row = std::min(i, rows - kLanes);
      TransposeSquare(&source(row, column), source.column_stride, &target(row, column),
                      target.row_stride);
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
// Rows of more than kLanes elements, of which the source has every second float. The last vector
// begins one float early, so that nothing past the end is read.
void CopyEverySecond(int64_t rows, int64_t columns, const Matrix<float>& source,
                     const Matrix<float>& target) {
  const int64_t last = columns - kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = &source(row, 0);
    float* to = &target(row, 0);
    for (int64_t i = 0; i < last; i += kLanes) {
      Store(hn::ConcatEven(Floats(), Load(from + 2 * i + kLanes), Load(from + 2 * i)), to + i);
    }
    from += 2 * last - 1;
    Store(hn::ConcatOdd(Floats(), Load(from + kLanes), Load(from)), to + last);
  }
}
#endif

// False if the strides do not suit vectors.
template <typename From, typename To>
bool CopyWithVectors(int64_t rows, int64_t columns, const Matrix<From>& source,
                     const Matrix<To>& target) {
  if (target.column_stride != 1 || columns < kLanes) return false;
  if (source.column_stride <= 1) {
    CopyRows(rows, columns, source, target);
    return true;
  }
  if (source.row_stride != 1 || rows < kLanes) return false;
  CopyColumnsToRows(rows, columns, source, target);
  return true;
}

// Highway exports no templates.
void WidenRow(const BFloat16* source, int64_t count, float* target) {
  Convert(source, count, target);
}
void NarrowRow(const float* source, int64_t count, BFloat16* target) {
  Convert(source, count, target);
}
bool CopyFloats(int64_t rows, int64_t columns, const Matrix<float>& source,
                const Matrix<float>& target) {
#if HWY_TARGET != HWY_SCALAR
  if (source.column_stride == 2 && target.column_stride == 1 && columns > kLanes) {
    CopyEverySecond(rows, columns, source, target);
    return true;
  }
#endif
  return CopyWithVectors(rows, columns, source, target);
}
bool Widen(int64_t rows, int64_t columns, const Matrix<BFloat16>& source,
           const Matrix<float>& target) {
  return CopyWithVectors(rows, columns, source, target);
}
bool Narrow(int64_t rows, int64_t columns, const Matrix<float>& source,
            const Matrix<BFloat16>& target) {
  return CopyWithVectors(rows, columns, source, target);
}
bool WidenE4M3(int64_t rows, int64_t columns, const Matrix<Float8E4M3>& source,
               const Matrix<float>& target) {
  return CopyWithVectors(rows, columns, source, target);
}
bool WidenE5M2(int64_t rows, int64_t columns, const Matrix<Float8E5M2>& source,
               const Matrix<float>& target) {
  return CopyWithVectors(rows, columns, source, target);
}
bool NarrowToE4M3(int64_t rows, int64_t columns, const Matrix<float>& source,
                  const Matrix<Float8E4M3>& target) {
  return CopyWithVectors(rows, columns, source, target);
}
bool NarrowToE5M2(int64_t rows, int64_t columns, const Matrix<float>& source,
                  const Matrix<Float8E5M2>& target) {
  return CopyWithVectors(rows, columns, source, target);
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(CopyFloats);
HWY_EXPORT(Widen);
HWY_EXPORT(Narrow);
HWY_EXPORT(WidenE4M3);
HWY_EXPORT(WidenE5M2);
HWY_EXPORT(NarrowToE4M3);
HWY_EXPORT(NarrowToE5M2);
HWY_EXPORT(WidenRow);
HWY_EXPORT(NarrowRow);

void ConvertRow(const BFloat16* source, int64_t count, float* target) {
  HWY_DYNAMIC_DISPATCH(WidenRow)(source, count, target);
}

void ConvertRow(const float* source, int64_t count, BFloat16* target) {
  HWY_DYNAMIC_DISPATCH(NarrowRow)(source, count, target);
}

template <typename From, typename To>
void CopyMatrix(int64_t rows, int64_t columns, Matrix<From> source, Matrix<To> target) {
  if (target.column_stride != 1 && target.row_stride == 1) {
    std::swap(rows, columns);
    source = source.Transposed();
    target = target.Transposed();
  }
  if constexpr (std::is_same_v<From, BFloat16>) {
    if (HWY_DYNAMIC_DISPATCH(Widen)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    if (HWY_DYNAMIC_DISPATCH(Narrow)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<From, Float8E4M3>) {
    if (HWY_DYNAMIC_DISPATCH(WidenE4M3)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<From, Float8E5M2>) {
    if (HWY_DYNAMIC_DISPATCH(WidenE5M2)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<To, Float8E4M3>) {
    if (HWY_DYNAMIC_DISPATCH(NarrowToE4M3)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<To, Float8E5M2>) {
    if (HWY_DYNAMIC_DISPATCH(NarrowToE5M2)(rows, columns, source, target)) return;
  } else if constexpr (std::is_same_v<From, float>) {
    if (HWY_DYNAMIC_DISPATCH(CopyFloats)(rows, columns, source, target)) return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    if constexpr (std::is_same_v<From, To>) {
      if (target.column_stride == 1 && source.column_stride == 1) {
        std::copy_n(&source(row, 0), columns, &target(row, 0));
        continue;
      }
    }
    if (target.column_stride == 1 && source.column_stride == 0) {
      std::fill_n(&target(row, 0), columns, static_cast<To>(source(row, 0)));
      continue;
    }
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column) {
      target(row, column) = static_cast<To>(source(row, column));
    }
  }
}

template void CopyMatrix(int64_t, int64_t, Matrix<float>, Matrix<float>);
template void CopyMatrix(int64_t, int64_t, Matrix<BFloat16>, Matrix<float>);
template void CopyMatrix(int64_t, int64_t, Matrix<float>, Matrix<BFloat16>);
template void CopyMatrix(int64_t, int64_t, Matrix<Float8E4M3>, Matrix<float>);
template void CopyMatrix(int64_t, int64_t, Matrix<float>, Matrix<Float8E4M3>);
template void CopyMatrix(int64_t, int64_t, Matrix<Float8E5M2>, Matrix<float>);
template void CopyMatrix(int64_t, int64_t, Matrix<float>, Matrix<Float8E5M2>);
template void CopyMatrix(int64_t, int64_t, Matrix<int64_t>, Matrix<int64_t>);
template void CopyMatrix(int64_t, int64_t, Matrix<uint8_t>, Matrix<uint8_t>);

}  // namespace pipeshard::cpu
#endif
