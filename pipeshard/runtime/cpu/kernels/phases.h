// A plane of an image, padded and sorted so that a window's tap reads consecutive floats at
// consecutive positions. Depthwise convolutions and poolings then work on whole vectors, whatever
// the stride and however short the rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pipeshard/mesh/layout.h"
#include "pipeshard/plan/kernels/window.h"

namespace pipeshard::cpu {

// Of the first `positions`, those at which a tap reads the input and not its padding.
Interval PositionsInside(const WindowAxis& axis, int64_t tap, int64_t positions, int64_t length);

// See WindowAxis for what a phase is. A "wide" output has rows as long as a phase's, and so has
// spare columns.
class Phases {
 public:
  // The parts of a kernel's scratch. Each has room for kPlaneOverrun floats more.
  struct Memory {
    float* input;
    float* input_gradient;
    float* output;  // This and the next two are wide.
    float* output_gradient;
    float* factors;
  };

  explicit Phases(const WindowedShape& shape);

  const WindowedShape& shape() const { return shape_; }
  int64_t input_plane() const { return shape_.input[0] * shape_.input[1]; }
  int64_t floats() const { return floats_; }  // Of all phases.
  int64_t width() const { return width_; }
  // From the first element of a wide output to its last.
  int64_t span() const { return (shape_.output[0] - 1) * width_ + shape_.output[1]; }
  // For each tap, in row-major order: what it reads for the first element of the output.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  // Fills the input's phases with `padding`, and the output's gradient with zeros.
  Memory Prepare(std::byte* scratch, float padding) const;

  // These two leave the padding, and the spare columns, as they are.
  void LoadInput(float* plane, float* phases) const;
  void LoadOutput(float* plane, float* wide) const;
  // What no phase has becomes zero.
  void StoreInput(float* phases, float* plane) const;
  void StoreOutput(float* wide, float* plane) const;

 private:
  // The part of a phase that is not padding.
  struct Inside {
    int64_t rows;
    int64_t columns;
    int64_t in_plane;  // Where it begins.
    int64_t in_phases;
  };

  WindowedShape shape_;
  int64_t width_;
  int64_t floats_ = 0;
  std::vector<Inside> insides_;
  std::vector<int64_t> offsets_;
};

}  // namespace pipeshard::cpu
