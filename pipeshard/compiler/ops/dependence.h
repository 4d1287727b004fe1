// What each value of a module follows from.
#pragma once

#include <functional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// By value: whether its node, or one before it, is a root.
std::vector<bool> Descendants(const Module& module,
                              const std::function<bool(const Node&)>& is_root);

// Trained or fixed.
bool IsWeight(const Module& module, const Node& node);
// An input that has rows, as opposed to a setting.
bool IsData(const Module& module, const Node& node);

// Whether the value adds up several products of its own size and type, such as a layer's and its
// adapter's. Lowering stores such a sum, since it takes less memory than its terms, and no pass of
// its own: each product adds to the one before.
bool IsSumOfProducts(const Module& module, int value);

std::vector<bool> DependsOnWeights(const Module& module);
std::vector<bool> DependsOnData(const Module& module);

}  // namespace pipeshard
