#include "pipeshard/plan/query/mesh_place.h"

namespace pipeshard {

int MeshPlace::IndexAlong(int axis) const {
  const MeshAxes inner = kAllAxes & ~(2 * OnlyAxis(axis) - 1);
  return position / GroupSize(inner) % shape[axis];
}

int MeshPlace::Rank(MeshAxes axes) const {
  int rank = 0;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (HasAxis(axes, axis)) rank = rank * shape[axis] + IndexAlong(axis);
  }
  return rank;
}

int MeshPlace::PositionOf(MeshAxes axes, int rank) const {
  int other = position;
  int stride = 1;
  for (auto axis = static_cast<int>(shape.size()) - 1; axis >= 0; stride *= shape[axis--]) {
    if (!HasAxis(axes, axis)) continue;
    other += (rank % shape[axis] - position / stride % shape[axis]) * stride;
    rank /= shape[axis];
  }
  return other;
}

std::vector<int> MeshPlace::GroupPositions(MeshAxes axes) const {
  std::vector<int> positions(GroupSize(axes));
  for (int rank = 0; rank < std::ssize(positions); ++rank) positions[rank] = PositionOf(axes, rank);
  return positions;
}

Interval MeshPlace::Tile(const proto::Tiles& tiles) const {
  Interval tile = {0, tiles.size()};
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (HasAxis(tiles.axes(), axis)) tile = EvenPart(tile, shape[axis], IndexAlong(axis));
  }
  return tile;
}

const proto::Tiles* TilesOf(const proto::Kernel& kernel) {
  if (kernel.has_collective()) return &kernel.collective().tiles();
  if (kernel.has_list_tokens()) return &kernel.list_tokens().tokens();
  if (kernel.has_take_tile()) return &kernel.take_tile().tiles();
  const proto::Indexing& indexing = kernel.has_gather() ? kernel.gather() : kernel.scatter_add();
  if (indexing.has_table()) return &indexing.table();
  const proto::Attention& attention =
      kernel.has_attention() ? kernel.attention() : kernel.attention_gradient();
  if (attention.has_queries()) return &attention.queries();
  const proto::RoutedProduct& routed =
      kernel.has_routed_product() ? kernel.routed_product() : kernel.routed_weight_gradient();
  if (routed.has_experts()) return &routed.experts();
  const proto::CrossEntropy& loss =
      kernel.has_cross_entropy() ? kernel.cross_entropy() : kernel.cross_entropy_gradient();
  return loss.has_classes() ? &loss.classes() : nullptr;
}

bool IsAllToAll(const proto::Collective& collective) {
  return collective.kind() == proto::Collective::ALL_TO_ALL || IsCounted(collective);
}

proto::Tiles GatheredTiles(const proto::Collective& all_to_all) {
  proto::Tiles tiles = all_to_all.tiles();
  tiles.set_size(all_to_all.gathered());
  return tiles;
}

}  // namespace pipeshard
