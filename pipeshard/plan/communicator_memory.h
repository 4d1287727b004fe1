// The memory that NCCL takes for a plan's communicators.
#pragma once

#include <cstdint>

#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// An estimate, for the buffers of one algorithm over all channels of a host with NVLink.
inline constexpr int64_t kNcclCommunicatorBytes = int64_t{256} << 20;

// The communicators with more than one rank that each device of the mesh belongs to: one for each
// group of meshes that it talks in, and one for each stream of each of its own groups.
int CommunicatorsOfMesh(const proto::Plan& plan, int mesh);

}  // namespace pipeshard
