#include "pipeshard/runtime/cpu/kernels/window_box.h"

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/phases.h"

namespace pipeshard::cpu {

WindowBox::Axis::Axis(const WindowAxis& axis, Interval positions)
    : reads{.pad_before = -axis.Source(positions.begin, 0)},
      segments(1),
      length((positions.size() - 1) * axis.stride + axis.extent()),
      position_step(axis.stride),
      tap_step(axis.dilation) {
  if (length <= positions.size() * axis.size) return;
  reads.stride = axis.stride;
  reads.dilation = axis.dilation;
  segments = axis.size;
  length = tap_step = positions.size();
  position_step = 1;
}

WindowBox::WindowBox(const WindowAxes& window, const PositionTile& tile)
    : window_(window),
      tile_(tile),
      down_(window[0], tile.ranges[0]),
      along_(window[1], tile.ranges[1]),
      channel_stride_(SpreadRowFloats(tile.images.size() * down_.size() * along_.size())) {}

void WindowBox::Load(const Planes& source, Interval terms, float* box) const {
  const Interval channels = {terms.begin / taps(), CeilDiv(terms.end, taps())};
  std::fill_n(box, channels.size() * channel_stride_, 0.0F);
  for (int64_t i = 0; i < down_.segments; ++i) {
    for (int64_t j = 0; j < along_.segments; ++j) LoadSegment(source, channels, {i, j}, box);
  }
}

void WindowBox::LoadSegment(const Planes& source, Interval channels, const Sides& segment,
                            float* box) const {
  const auto [i, j] = segment;
  const Interval rows = PositionsInside(down_.reads, i, down_.length, source.sides[0]);
  const Interval columns = PositionsInside(along_.reads, j, along_.length, source.sides[1]);
  if (rows.size() == 0 || columns.size() == 0) return;
  const int64_t in_plane =
      down_.reads.Source(rows.begin, i) * source.sides[1] + along_.reads.Source(columns.begin, j);
  const int64_t width = along_.size();
  box += (i * down_.length + rows.begin) * width + j * along_.length + columns.begin;
  for (int64_t image = 0; image < tile_.images.size(); ++image) {
    for (int64_t channel = 0; channel < channels.size(); ++channel) {
      float* from = source.At(tile_.images.begin + image, channels.begin + channel) + in_plane;
      CopyMatrix<float>(rows.size(), columns.size(),
                        {from, down_.reads.stride * source.sides[1], along_.reads.stride},
                        {box + channel * channel_stride_ + image * down_.size() * width, width});
    }
  }
}

void WindowBox::FindPositions(int64_t* offsets) const {
  for (int64_t image = 0; image < tile_.images.size(); ++image) {
    for (int64_t row = 0; row < tile_.ranges[0].size(); ++row) {
      const int64_t first = (image * down_.size() + row * down_.position_step) * along_.size();
      for (int64_t column = 0; column < tile_.ranges[1].size(); ++column) {
        *offsets++ = first + column * along_.position_step;
      }
    }
  }
}

void WindowBox::FindTerms(Interval terms, int64_t* offsets) const {
  const int64_t first_tap = terms.begin % taps();
  for (int64_t at = 0; at < terms.size(); ++at) {
    if (at >= taps()) {
      offsets[at] = offsets[at - taps()] + channel_stride_;
      continue;
    }
    const int64_t tap = (first_tap + at) % taps();
    offsets[at] = (first_tap + at) / taps() * channel_stride_ +
                  tap / window_[1].size * down_.tap_step * along_.size() +
                  tap % window_[1].size * along_.tap_step;
  }
}

}  // namespace pipeshard::cpu
