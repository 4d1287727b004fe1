#include "pipeshard/compiler/lowering/device_tile.h"

#include <map>
#include <set>

namespace pipeshard {
namespace {

// Each distinct way in which a size is split, as a layout of one factor.
std::set<std::vector<AxisLayout>> DistinctSplits(const Module& module) {
  std::set<std::vector<AxisLayout>> splits;
  for (int value = 0; value < module.value_count(); ++value) {
    const Layout& layout = module.value(value).layout;
    for (const DimFactor& factor : layout.SplitFactors()) {
      std::vector<AxisLayout> axes(DeviceTile().grid.size());
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        if (layout.axis(axis) == AxisLayout(Split{factor}))
          axes[axis] = Split{{.size = factor.size}};
      }
      splits.insert(std::move(axes));
    }
  }
  return splits;
}

}  // namespace

DeviceTile DeviceTile::Of(const Pipeline& pipeline, MeshId mesh, int microbatch, int position) {
  DeviceTile tile = {{pipeline.shape.microbatches}, {microbatch}};
  const AxisSizes& shape = pipeline.meshes[mesh].setting().shape();
  for (size_t axis = shape.size(); axis > 0; position /= shape[--axis]) {
    tile.grid[axis] = shape[axis - 1];
    tile.position[axis] = position % shape[axis - 1];
  }
  return tile;
}

TensorType DeviceTile::TypeOf(const ValueInfo& value) const {
  return {value.type.dtype, value.layout.TileShape(value.type.shape, grid, position)};
}

OpTypes DeviceTile::TypesOf(const Module& module, const Node& node) const {
  OpTypes types;
  for (int value : node.operands) types.operands.push_back(TypeOf(module.value(value)));
  for (int value : node.results) types.results.push_back(TypeOf(module.value(value)));
  return types;
}

Interval RowsOf(const Pipeline& pipeline, int microbatch) {
  return EvenPart({0, pipeline.batch}, pipeline.shape.microbatches, microbatch);
}

std::optional<proto::Tiles> MeshTilesOf(const Layout& layout, const DimFactor& factor) {
  const MeshAxes axes = AxesWith(MeshLayoutOf(layout), Split{factor});
  if (axes == 0) return std::nullopt;
  proto::Tiles tiles;
  tiles.set_axes(axes);
  tiles.set_size(factor.size);
  return tiles;
}

DeviceClasses ClassifyDevices(const Module& module, const Pipeline& pipeline, MeshId mesh) {
  std::vector<std::pair<Layout, DimFactor>> splits;
  for (const std::vector<AxisLayout>& axes : DistinctSplits(module)) {
    splits.emplace_back(Layout(axes), *Layout(axes).SplitFactors().begin());
  }
  DeviceClasses classes;
  std::map<std::vector<int64_t>, int> known;
  for (int position = 0; position < pipeline.meshes[mesh].devices.size(); ++position) {
    std::vector<int64_t> sizes;
    // Microbatches have at most two sizes, and the larger come first.
    for (int microbatch : {0, pipeline.shape.microbatches - 1}) {
      const DeviceTile tile = DeviceTile::Of(pipeline, mesh, microbatch, position);
      for (const auto& [layout, factor] : splits) sizes.push_back(tile.Of(layout, factor).size());
    }
    const auto [entry, is_new] = known.emplace(std::move(sizes), classes.examples.size());
    if (is_new) classes.examples.push_back(position);
    classes.class_of.push_back(entry->second);
  }
  return classes;
}

}  // namespace pipeshard
