// The arithmetic of a logical mesh, as kernel.proto defines it for Tiles.
#pragma once

#include <vector>

#include "pipeshard/mesh/axes.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// One device of a logical mesh. The default is the only device of its mesh.
struct MeshPlace {
  AxisSizes shape = {};
  int position = 0;

  int IndexAlong(int axis) const;

  // Its group is the devices that differ from it only along `axes`.
  int GroupSize(MeshAxes axes) const { return pipeshard::GroupSize(shape, axes); }
  int Rank(MeshAxes axes) const;
  MeshPlace Member(MeshAxes axes, int rank) const { return {shape, PositionOf(axes, rank)}; }
  int PositionOf(MeshAxes axes, int rank) const;
  std::vector<int> GroupPositions(MeshAxes axes) const;  // By rank.

  // The device's own indices. With no axis, it has them all.
  Interval Tile(const proto::Tiles& tiles) const;

  auto operator<=>(const MeshPlace&) const = default;
};

// The tiles by which a kernel's work depends on its device's place; null if there are none.
const proto::Tiles* TilesOf(const proto::Kernel& kernel);

inline bool IsCounted(const proto::Collective& collective) {
  return collective.kind() == proto::Collective::COUNTED_ALL_TO_ALL;
}
bool IsAllToAll(const proto::Collective& collective);  // Counted or not.

// The tiles that an all-to-all puts together.
proto::Tiles GatheredTiles(const proto::Collective& all_to_all);

}  // namespace pipeshard
