// The inverses of the circular and the hyperbolic functions, made of the kernels' own.
#pragma once

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

Value Atan2(Value y, Value x);
Value Atan(Value x);
Value Asin(Value x);
Value Acos(Value x);
Value Asinh(Value x);
Value Acosh(Value x);

}  // namespace pipeshard
