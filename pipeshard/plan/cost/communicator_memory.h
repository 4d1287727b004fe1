// The memory that NCCL takes for a plan's communicators.
#pragma once

#include <cstdint>

#include "pipeshard/base/ids.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// An estimate, for one communicator. NCCL opens as many channels as it takes to fill the links
// inside a host, and each has buffers of about 10 MiB.
int64_t NcclCommunicatorBytes(const Cluster& cluster);

// The communicators with more than one rank that each device of the mesh belongs to: one for each
// group of meshes that it talks in, and one for each stream of each of its own groups.
int CommunicatorsOfMesh(const proto::Plan& plan, MeshId mesh);

}  // namespace pipeshard
