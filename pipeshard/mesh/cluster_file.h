// Clusters as users name them: in a file, or by a kind of device.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

// Protobuf text format; see proto/cluster.proto. An error names the line.
absl::StatusOr<Cluster> ParseCluster(absl::string_view text);
absl::StatusOr<Cluster> LoadCluster(const std::string& path);
// States every figure, to 12 digits, so that parsing the result gives the same cluster.
std::string PrintCluster(const Cluster& cluster);

// `kind` is "cpu", "v100-16gb", "a100-80gb", "h100-80gb", or "cuda", which has an H100's figures.
// "h100-80gb-published" has the rates of other systems' kernels, in place of ours.
absl::StatusOr<Cluster> PresetCluster(absl::string_view kind, int hosts, int devices_per_host);

}  // namespace pipeshard
