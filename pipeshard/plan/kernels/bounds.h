// Interval arithmetic for the functions of elementwise programs. It tells what a mask does to a
// whole block of scores, without computing each of them.
#pragma once

#include <array>
#include <cmath>

#include "pipeshard/base/dtype.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Every element lies from `low` to `high`. If nothing is known, both are NaN, so that every
// comparison is false.
struct Bounds {
  double low;
  double high;

  bool IsExactly(double value) const { return low == value && high == value; }
};

inline constexpr Bounds kUnknownBounds = {NAN, NAN};
inline constexpr Bounds kEmptyBounds = {INFINITY, -INFINITY};

Bounds Union(Bounds a, Bounds b);

// As a value of that type has them: floats are rounded, and of integers that a double does not hold
// exactly, nothing is known.
Bounds StoredAs(DType dtype, Bounds bounds);

// Of a function's result, which has the given type. Spare operands are ignored.
Bounds BoundsOf(proto::Function function, DType dtype, const std::array<Bounds, 3>& operands);

// Added to any score that occurs in practice, this leaves a key a weight of exactly zero, beside
// one whose bias is ten times nearer to 0.
inline constexpr double kMaskedBias = -1e30;

}  // namespace pipeshard
