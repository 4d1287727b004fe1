// The arithmetic of a logical mesh, as kernel.proto defines it for MeshAxes and Tiles.
#pragma once

#include <vector>

#include "pipeshard/mesh/layout.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// One device of a logical mesh. The default is the only device of its mesh.
struct MeshPlace {
  int devices = 1;
  int columns = 1;   // Divides `devices`.
  int position = 0;  // Counts row by row.

  // Its group is the devices that differ from it only along `axes`.
  int GroupSize(proto::MeshAxes axes) const;
  int Rank(proto::MeshAxes axes) const;
  MeshPlace Member(proto::MeshAxes axes, int rank) const;
  std::vector<int> GroupPositions(proto::MeshAxes axes) const;  // By rank.

  // The device's own indices. With no axis, it has them all.
  Interval Tile(const proto::Tiles& tiles) const;
};

// The tiles by which a kernel's work depends on its device's place; null if there are none.
const proto::Tiles* TilesOf(const proto::Kernel& kernel);

}  // namespace pipeshard
