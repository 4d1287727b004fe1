// The patterns of the rebuild pass. Each is given a value, and returns one with the same elements
// that is made by a whole op, or an invalid one.
#pragma once

#include <map>
#include <optional>
#include <utility>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/rebuild/mask_bounds.h"

namespace pipeshard {

// A value as another of its shape, combined with a number.
struct WithNumber {
  Value rest;
  double number;
};

// Takes off every multiplication and division by a constant; the number is 1 if there is none.
WithNumber WithoutScale(Value x);
// Takes off the addition of a constant; the number is 0 if there is none.
WithNumber WithoutOffset(Value x);

// The operands of `x` in both orders, if it is this function of two; or else none.
std::vector<std::pair<Value, Value>> BothOrders(Value x, proto::Function function);

// Whether a constant of the graph is `expected`, but for float32's rounding.
bool IsAbout(double constant, double expected);

Value RebuildNorm(Value x);
Value RebuildGelu(Value x);
Value RebuildAttention(Value x, MaskAnalysis& masks);

}  // namespace pipeshard
