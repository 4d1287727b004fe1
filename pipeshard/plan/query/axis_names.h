// What the axes of a mesh are called, by what most of its products split along them.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/mesh/axes.h"

namespace pipeshard {

inline constexpr const char* kDataAxis = "data";
inline constexpr const char* kContextAxis = "context";
inline constexpr const char* kExpertAxis = "expert";
inline constexpr const char* kTensorAxis = "tensor";

// "data 2 x context 2 x tensor 4", or "one device". An axis without a name is left out.
std::string AxesText(const std::vector<std::string>& names, const AxisSizes& shape);

}  // namespace pipeshard
