// Reads an image at coordinates that are data, as PyTorch's grid_sample does.
#pragma once

#include <string>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

struct GridSampling {
  std::string mode;     // "linear", "nearest" or "cubic".
  std::string padding;  // "zeros", "border" or "reflection".
  bool aligns_corners = false;
};

// x[batch,channels,sides...] and grid[batch,points...,axes] -> [batch,channels,points...]. The
// coordinates go from -1 to 1, and that of the last side comes first.
Value SampleAtGrid(Value x, Value grid, const GridSampling& options);

}  // namespace pipeshard
