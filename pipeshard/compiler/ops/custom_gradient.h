// Gradients that a model spells out itself, as with PyTorch's custom functions and hooks.
#pragma once

#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Of an op whose results are its first operands. It lasts only until the gradients are there.
struct CustomGradient {};

// Stands for the gradient of `result` in the nodes that WithGradients is given, and nowhere else.
Value ComingGradient(Value result);

// The results again, but `gradients` replace what they would pass back: one for each of `inputs`,
// invalid for none, computed from `coming`, which has one for each result. The results must be
// floats.
std::vector<Value> WithGradients(const std::vector<Value>& results,
                                 const std::vector<Value>& coming, const std::vector<Value>& inputs,
                                 const std::vector<Value>& gradients);

}  // namespace pipeshard
