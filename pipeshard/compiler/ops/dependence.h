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

std::vector<bool> DependsOnWeights(const Module& module);
std::vector<bool> DependsOnData(const Module& module);

}  // namespace pipeshard
