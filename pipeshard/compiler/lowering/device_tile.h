// One device at one microbatch: a position in the grid of time and the mesh's axes.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

struct DeviceTile {
  static DeviceTile Of(const Pipeline& pipeline, MeshId mesh, int microbatch, int position);

  Interval Of(const Layout& layout, const DimFactor& factor) const {
    return layout.Tile(factor, grid, position);
  }
  TensorType TypeOf(const ValueInfo& value) const;
  OpTypes TypesOf(const Module& module, const Node& node) const;

  std::array<int64_t, 1 + kMaxMeshAxes> grid = {};  // Only as far as a layout splits.
  std::array<int64_t, 1 + kMaxMeshAxes> position = {};
};

// The rows of the batch that a microbatch has.
Interval RowsOf(const Pipeline& pipeline, int microbatch);

// How the mesh's axes split a factor of the layout; nothing if they do not.
std::optional<proto::Tiles> MeshTilesOf(const Layout& layout, const DimFactor& factor);

// Devices whose tiles of all values have the same shapes can share their tasks.
struct DeviceClasses {
  std::vector<int> class_of;  // By position.
  std::vector<int> examples;  // A position for each class. The first has the largest tiles.
};
DeviceClasses ClassifyDevices(const Module& module, const Pipeline& pipeline, MeshId mesh);

}  // namespace pipeshard
