#include "pipeshard/plan/query/mesh_place.h"

#include <algorithm>

namespace pipeshard {
namespace {

bool HasRows(proto::MeshAxes axes) { return (axes & proto::ROW_AXIS) != 0; }
bool HasColumns(proto::MeshAxes axes) { return (axes & proto::COLUMN_AXIS) != 0; }

}  // namespace

int MeshPlace::GroupSize(proto::MeshAxes axes) const {
  return (HasRows(axes) ? devices / columns : 1) * (HasColumns(axes) ? columns : 1);
}

int MeshPlace::Rank(proto::MeshAxes axes) const {
  const int row = HasRows(axes) ? position / columns : 0;
  return HasColumns(axes) ? row * columns + position % columns : row;
}

MeshPlace MeshPlace::Member(proto::MeshAxes axes, int rank) const {
  const int width = HasColumns(axes) ? columns : 1;
  const int row = HasRows(axes) ? rank / width : position / columns;
  const int column = HasColumns(axes) ? rank % width : position % columns;
  return {devices, columns, row * columns + column};
}

std::vector<int> MeshPlace::GroupPositions(proto::MeshAxes axes) const {
  std::vector<int> positions(GroupSize(axes));
  for (int rank = 0; rank < std::ssize(positions); ++rank) {
    positions[rank] = Member(axes, rank).position;
  }
  return positions;
}

Interval MeshPlace::Tile(const proto::Tiles& tiles) const {
  Interval tile = {0, tiles.size()};
  if (HasRows(tiles.axes())) tile = EvenPart(tile, devices / columns, position / columns);
  if (HasColumns(tiles.axes())) tile = EvenPart(tile, columns, position % columns);
  return tile;
}

const proto::Tiles* TilesOf(const proto::Kernel& kernel) {
  if (kernel.has_collective()) return &kernel.collective().tiles();
  if (kernel.has_take_tile()) return &kernel.take_tile().tiles();
  const proto::Indexing& indexing = kernel.has_gather() ? kernel.gather() : kernel.scatter_add();
  if (indexing.has_table()) return &indexing.table();
  const proto::CrossEntropy& loss =
      kernel.has_cross_entropy() ? kernel.cross_entropy() : kernel.cross_entropy_gradient();
  return loss.has_classes() ? &loss.classes() : nullptr;
}

}  // namespace pipeshard
