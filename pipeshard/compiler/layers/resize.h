// Resizing, one axis at a time. Each element is a weighted sum of a few that are gathered.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// With the names and the values of the attributes of ONNX's Resize.
struct ResizeMethod {
  std::string mode;
  std::string coordinates;
  std::string rounding;
  double cubic_coefficient = 0;
  bool excludes_outside = false;
};

struct ResizedAxis {
  int axis = 0;
  int64_t before = 0;
  int64_t after = 0;
  double scale = 1;
};

Value Resize(Value x, const ResizeMethod& method, std::vector<ResizedAxis> axes);

}  // namespace pipeshard
