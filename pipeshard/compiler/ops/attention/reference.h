// The slow reference of attention and of its gradient.
#pragma once

#include <vector>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

void EvaluateAttention(const Attending& attending, const Operands& operands,
                       std::vector<Array>& results);
void EvaluateAttentionGradient(const Attending& attending, const Operands& operands,
                               std::vector<Array>& results);

}  // namespace pipeshard
