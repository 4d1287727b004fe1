// What a window reads from some channels at some positions, copied with its padding. Any tap at any
// position is then at the sum of two offsets, so a product can read it without further copies.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "pipeshard/base/numeric.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/plan/kernels/window.h"

namespace pipeshard::cpu {

using Sides = std::array<int64_t, 2>;  // Down the rows, and along them.

// The planes of one group of a dense tensor [image, group, channel, row, column].
struct Planes {
  int64_t plane() const { return sides[0] * sides[1]; }
  float* At(int64_t image, int64_t channel) const {
    return data + image * image_stride + channel * plane();
  }

  float* data;
  int64_t image_stride;
  int64_t channels;
  Sides sides;
};

// Whole images, whole rows of one image, or a part of one row.
struct PositionTile {
  int64_t per_image() const { return ranges[0].size() * ranges[1].size(); }
  int64_t size() const { return images.size() * per_image(); }

  Interval images;
  std::array<Interval, 2> ranges;
};

// Covers the positions of all images with tiles of at most `most`.
template <typename Visit>
void ForEachTile(int64_t images, const Sides& sides, int64_t most, const Visit& visit) {
  const auto step = [&](int64_t total, int64_t each) {
    return EvenBlock(total, std::max<int64_t>(most / each, 1));
  };
  const int64_t image_step = step(images, sides[0] * sides[1]);
  const int64_t row_step = step(sides[0], sides[1]);
  const int64_t column_step = step(sides[1], 1);
  for (int64_t image = 0; image < images; image += image_step) {
    for (int64_t row = 0; row < sides[0]; row += row_step) {
      for (int64_t column = 0; column < sides[1]; column += column_step) {
        visit(PositionTile{{image, std::min(image + image_step, images)},
                           {Interval{row, std::min(row + row_step, sides[0])},
                            Interval{column, std::min(column + column_step, sides[1])}}});
      }
    }
  }
}

// A term is a channel and a tap, numbered as in a row of the weights.
class WindowBox {
 public:
  WindowBox(const WindowAxes& window, const PositionTile& tile);

  // Copies the channels that the terms have. Each takes at most a float for each tap and position,
  // and two cache lines more.
  void Load(const Planes& source, Interval terms, float* box) const;

  // These write one offset for each.
  void FindPositions(int64_t* offsets) const;
  void FindTerms(Interval terms, int64_t* offsets) const;

 private:
  // Along one axis the box has one segment, which is all that the window covers. Where a stride or
  // a dilation leaves wide gaps in that, it has a segment for each tap instead.
  struct Axis {
    Axis(const WindowAxis& axis, Interval positions);
    int64_t size() const { return segments * length; }

    WindowAxis reads;  // Its positions are a segment's elements, and its taps are the segments.
    int64_t segments;
    int64_t length;
    int64_t position_step;
    int64_t tap_step;
  };

  void LoadSegment(const Planes& source, Interval channels, const Sides& segment, float* box) const;
  int64_t taps() const { return window_[0].size * window_[1].size; }

  WindowAxes window_;
  PositionTile tile_;
  Axis down_;
  Axis along_;
  int64_t channel_stride_;
};

}  // namespace pipeshard::cpu
