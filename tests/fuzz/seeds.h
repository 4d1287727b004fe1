// Good inputs for the fuzz targets to start from.
#pragma once

#include <string>
#include <vector>

namespace pipeshard::fuzz {

using Seeds = std::vector<std::string>;

// The name of every dynamic dimension of the ONNX seeds.
inline constexpr char kOpenBatch[] = "open_batch";

Seeds SafetensorsSeeds();
Seeds NpySeeds();
Seeds TextSeeds();
Seeds ClusterSeeds();
Seeds OnnxSeeds();
// These two are messages, but for one whole file.
Seeds PlanSeeds();
Seeds ManifestSeeds();
// Messages: plans for one host, and a kernel of each sort that some models have.
Seeds JobSeeds();
Seeds KernelSeeds();

// The path of a copy of the checkpoint that the manifest's seeds belong to.
const std::string& ScratchCheckpoint();

}  // namespace pipeshard::fuzz
