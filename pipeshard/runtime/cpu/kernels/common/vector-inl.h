// Loops, sums and functions over vectors of floats. Highway compiles this once for each target.
#if defined(PIPESHARD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPESHARD_VECTOR_INL_H
#undef PIPESHARD_VECTOR_INL_H
#else
#define PIPESHARD_VECTOR_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector value, float* to) { hn::StoreU(value, Floats(), to); }

// A whole vector's place in a row.
struct WholeVector {
  HWY_INLINE Vector Load(const float* row) const { return hn::LoadU(Floats(), row + first); }
  HWY_INLINE void Store(Vector value, float* row) const {
    hn::StoreU(value, Floats(), row + first);
  }
  HWY_INLINE static Vector Pad(Vector value, float /*padding*/) { return value; }

  int64_t first;
};

// The end of a row, where it does not fill a vector. Memory past the end is never touched.
struct PartialVector {
  HWY_INLINE Vector Load(const float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    std::array<float, kLanes> lanes = {};
    std::copy_n(row + first, count, lanes.data());
    return hn::LoadU(Floats(), lanes.data());
#else
    return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), row + first);
#endif
  }
  HWY_INLINE void Store(Vector value, float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    std::array<float, kLanes> lanes;
    hn::StoreU(value, Floats(), lanes.data());
    std::copy_n(lanes.data(), count, row + first);
#else
    hn::BlendedStore(value, hn::FirstN(Floats(), count), Floats(), row + first);
#endif
  }
  // Sets the lanes past the end.
  HWY_INLINE Vector Pad(Vector value, float padding) const {
    return hn::IfThenElse(hn::FirstN(Floats(), count), value, Splat(padding));
  }

  int64_t first;
  int64_t count;
};

// Calls `visit` with the place of each vector in a row of `count` floats.
template <typename Visit>
HWY_INLINE void ForEachVector(int64_t count, const Visit& visit) {
  int64_t first = 0;
#pragma GCC unroll 2
  for (; first + kLanes <= count; first += kLanes) visit(WholeVector{first});
  if (first < count) visit(PartialVector{first, count - first});
}

// A float adds up at most this many terms, before the sum moves on in double precision.
inline constexpr int64_t kTermsPerFloat = 32;

// The sum of the vectors `term(place)` over a row of `count` floats.
template <typename Term>
HWY_INLINE double SumOver(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t first = 0; first < count;) {
    const int64_t end = std::min(count, first + 2 * kTermsPerFloat * kLanes);
    Vector even = Splat(0);
    Vector odd = Splat(0);
    for (; first + 2 * kLanes <= end; first += 2 * kLanes) {
      even = hn::Add(even, term(WholeVector{first}));
      odd = hn::Add(odd, term(WholeVector{first + kLanes}));
    }
    for (; first < end; first += kLanes) {
      const PartialVector place = {first, std::min(kLanes, end - first)};
      even = hn::Add(even, place.Pad(term(place), 0));
    }
    total += hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(even, odd)));
  }
  return total;
}

// Sets each of `sums`, or adds to it, the sum of its column. `terms_of(row, column, width)` gives
// the terms of a strip of a row: a function of a place that counts from `column`.
template <int64_t kStrip, typename TermsOf>
HWY_INLINE void SumColumns(int64_t rows, int64_t columns, bool accumulate, float* sums,
                           const TermsOf& terms_of) {
  HWY_ALIGN std::array<float, kStrip> partial;
  HWY_ALIGN std::array<double, kStrip> totals;
  for (int64_t column = 0; column < columns; column += kStrip) {
    const int64_t width = std::min(kStrip, columns - column);
    for (int64_t i = 0; i < width; ++i) totals[i] = accumulate ? sums[column + i] : 0;
    for (int64_t first = 0; first < rows; first += kTermsPerFloat) {
      std::fill_n(partial.data(), width, 0);
      for (int64_t row = first; row < std::min(rows, first + kTermsPerFloat); ++row) {
        const auto term = terms_of(row, column, width);
        ForEachVector(width, [&term, row_sums = partial.data()](auto at) HWY_ATTR {
          at.Store(hn::Add(at.Load(row_sums), term(at)), row_sums);
        });
      }
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) totals[i] += partial[i];
    }
    for (int64_t i = 0; i < width; ++i) sums[column + i] = static_cast<float>(totals[i]);
  }
}

// Unlike Highway's Max and Min, these give NaN if either operand is.
HWY_INLINE Vector MaxOrNan(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
HWY_INLINE Vector MinOrNan(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}

// The largest of `count` floats, or NaN if one of them is.
inline float LargestOf(const float* row, int64_t count) {
  Vector largest = Splat(-kInfinity);
  auto is_nan = hn::FirstN(Floats(), 0);
  ForEachVector(count, [&](auto at) HWY_ATTR {
    const Vector x = at.Pad(at.Load(row), -kInfinity);
    largest = hn::Max(largest, x);
    is_nan = hn::Or(is_nan, hn::IsNaN(x));
  });
  return hn::AllFalse(Floats(), is_nan) ? hn::GetLane(hn::MaxOfLanes(Floats(), largest))
                                        : std::numeric_limits<float>::quiet_NaN();
}

// NaN stays.
HWY_INLINE Vector Clamp(Vector x, float low, float high) {
  x = hn::IfThenElse(hn::Lt(x, Splat(low)), Splat(low), x);
  return hn::IfThenElse(hn::Gt(x, Splat(high)), Splat(high), x);
}

// The coefficients are in ascending order.
template <typename... Higher>
HWY_INLINE Vector Polynomial(Vector x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Splat(lowest);
  } else {
    return hn::MulAdd(Polynomial(x, higher...), x, Splat(lowest));
  }
}

// As the next, for x up to 89.
HWY_INLINE Vector BoundedExponential(Vector x) {
  x = hn::IfThenElse(hn::Lt(x, Splat(-87.4F)), Splat(-87.4F), x);
  // x = n log(2) + r. Adding the offset rounds n, and leaves n + 126 in the lowest bits.
  const Vector offset = Splat(0x1.8p23F + 126);
  const Vector shifted = hn::MulAdd(x, Splat(1.44269504F), offset);
  const Vector n = hn::Sub(shifted, offset);
  const Vector r = hn::MulAdd(n, Splat(2.12194440e-4F), hn::MulAdd(n, Splat(-0.693359375F), x));
  // The factors are 2^(n-1) and 2 exp(r), since 2^n itself may be too large for a float.
  const Vector power =
      hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Floats>(), shifted)));
  return hn::Mul(power, Polynomial(r, 2.0F, 2.0F, 1.0F, 1.0F / 3, 1.0F / 12, 1.0F / 60, 1.0F / 360,
                                   1.0F / 2520));
}

// Unlike Highway's Exp, it keeps NaN and overflows to infinity. Results under 2e-38 may become 0.
HWY_INLINE Vector Exponential(Vector x) {
  return BoundedExponential(hn::IfThenElse(hn::Gt(x, Splat(89)), Splat(89), x));
}

}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
