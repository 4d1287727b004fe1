// The few sentences with which an engineer would sum up a plan.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/plan/explain/facts.h"

namespace pipeshard::explain {

// "4 stages, each data 2 x context 2 x tensor 4".
std::string StagesPhrase(const proto::Plan& plan);
// "1.472 s a step, 712k tokens a second, 41% of the bf16 peak".
std::string SpeedPhrase(const Facts& facts);
// "61% products, 22% attention, 9% other kernels, 5% collectives, 3% idle".
std::string TimePhrase(const Facts& facts);
// "630 of 633 products skip rows that cannot matter, which the prediction leaves out".
std::string SkippingPhrase(const proto::Plan& plan);
// One for each kind of device, and one for the links.
std::vector<std::string> HardwarePhrases(const Facts& facts);

}  // namespace pipeshard::explain
