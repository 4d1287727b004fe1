// Ways to divide a mesh's devices into the meshes of a pipeline, and the links that each then has.
#pragma once

#include <vector>

#include "pipeshard/compiler/sharding/prices.h"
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
DeviceSpec WeakestDevice(const VirtualMesh& mesh, Interval devices);

// By MeshAxes, for a logical mesh of that shape.
std::vector<GroupLinks> LinksOf(const VirtualMesh& mesh, const AxisSizes& shape);
// The same at once, as if it began a row of hosts with `per_host` devices each and suited them.
std::vector<GroupLinks> EvenLinksOf(const Cluster& cluster, int per_host, const AxisSizes& shape);

}  // namespace pipeshard
