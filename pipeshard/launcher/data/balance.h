// Orders a batch's rows so that any run of them has about its share of the work.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/launcher/data/inputs.h"

namespace pipeshard {

// The rows' numbers, in their new order. It suits any layout. If all work is equal, they stay.
std::vector<int64_t> BalancedOrder(const std::vector<int64_t>& work);

// Leaves the rows alone unless some input of the plan shows their work. Either way it sets the
// order, if the plan asks for that.
void BalanceRows(const proto::Plan& plan, InputValues& values);

}  // namespace pipeshard
