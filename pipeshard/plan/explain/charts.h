// The page's pictures, as HTML. Each has a bounded size, and says what it leaves out.
#pragma once

#include <string>

#include "pipeshard/plan/explain/facts.h"

namespace pipeshard::explain {

std::string DeviceMap(const Facts& facts);
std::string Timeline(const Facts& facts);
std::string MemoryCharts(const Facts& facts);

}  // namespace pipeshard::explain
