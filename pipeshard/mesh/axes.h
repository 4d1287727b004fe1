// The axes of a logical mesh.
#pragma once

#include <bit>
#include <vector>

namespace pipeshard {

inline constexpr int kMaxMeshAxes = 8;

// Outermost first: devices count through the last axis first.
using AxisSizes = std::vector<int>;

// A set of axes, with bit i for axis i. It may name axes that a mesh lacks, which have size 1.
using MeshAxes = int;
inline constexpr MeshAxes kAllAxes = (1 << kMaxMeshAxes) - 1;

constexpr MeshAxes OnlyAxis(int axis) { return 1 << axis; }
constexpr bool HasAxis(MeshAxes axes, int axis) { return (axes >> axis & 1) != 0; }
constexpr bool AreMeshAxes(int axes) { return axes >= 0 && axes <= kAllAxes; }

// These two take a set that is not empty.
constexpr int OutermostAxis(MeshAxes axes) { return std::countr_zero(static_cast<unsigned>(axes)); }
constexpr int InnermostAxis(MeshAxes axes) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(axes))) - 1;
}

// The devices that differ only along `axes`.
inline int GroupSize(const AxisSizes& shape, MeshAxes axes = kAllAxes) {
  int size = 1;
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    size *= HasAxis(axes, axis) ? shape[axis] : 1;
  return size;
}

// Those with more than one device.
inline MeshAxes WideAxes(const AxisSizes& shape) {
  MeshAxes axes = 0;
  for (int axis = 0; axis < std::ssize(shape); ++axis) axes |= shape[axis] > 1 ? OnlyAxis(axis) : 0;
  return axes;
}

}  // namespace pipeshard
