// Good inputs for the fuzz targets to start from.
#pragma once

#include <string>
#include <vector>

namespace pipeshard::fuzz {

using Seeds = std::vector<std::string>;

Seeds SafetensorsSeeds();
Seeds NpySeeds();
Seeds TextSeeds();
Seeds ClusterSeeds();
Seeds OnnxSeeds();
Seeds PlanSeeds();  // Messages, but for one whole file.

}  // namespace pipeshard::fuzz
