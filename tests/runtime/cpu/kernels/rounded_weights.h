// A GPU's tensor cores take attention's weights p and the scores' gradient ds as bfloat16. Rounding
// moves each by at most a share u of itself, and so moves a sum by u times the sum of its terms'
// sizes: y by u sum p|v|, dv by u sum p|dy|, dq by u |scale| sum |ds||k| and dk by
// u |scale| sum |ds||q|. The bias's gradient is summed before any rounding.
#pragma once

#include <vector>

#include "pipeshard/compiler/ir/array.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

// Those sums for each element of each result of attention or its gradient, without u. They are zero
// unless all operands but the bias are bfloat16.
std::vector<Array> SizesOfRoundedTerms(const Op& op, double scale, std::vector<Array> operands,
                                       const std::vector<TensorType>& results);

}  // namespace pipeshard
