// Ways to divide a mesh's devices into the meshes of a pipeline, and the links that each then has.
#pragma once

#include <array>
#include <vector>

#include "pipeshard/mesh/layout.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard {

// Runs of positions in the whole mesh, in order.
using Division = std::vector<Interval>;

// Divisions of a run of devices into `parts`. They follow hosts, and kinds of hosts, where they
// can.
std::vector<Division> Divide(const VirtualMesh& mesh, Interval devices, int parts);

// The runs of devices that a plan may keep to, the whole mesh first.
std::vector<Interval> UsefulRuns(const VirtualMesh& mesh);

VirtualMesh PartOf(const VirtualMesh& mesh, Interval devices);

// The slowest and the smallest that any of its devices is.
DeviceSpec WeakestDevice(const VirtualMesh& mesh);

// By proto::MeshAxes: the CollectiveTraffic::link of a logical mesh's groups.
std::array<Link, 4> GroupLinks(const VirtualMesh& mesh, int columns);

}  // namespace pipeshard
