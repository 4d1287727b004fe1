// The axes of a mesh of rows and columns.
#pragma once

#include "pipeshard/mesh/axes.h"

namespace pipeshard {

inline constexpr MeshAxes kNoAxis = 0;
inline constexpr MeshAxes kRowAxis = OnlyAxis(0);
inline constexpr MeshAxes kColumnAxis = OnlyAxis(1);
inline constexpr MeshAxes kBothAxes = kRowAxis | kColumnAxis;

}  // namespace pipeshard
