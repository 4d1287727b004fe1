#include "pipeshard/runtime/cpu/kernels/phases.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"

namespace pipeshard::cpu {
namespace {

// The elements of a plane that lie whole strides from the first.
Matrix<float> EveryStride(const WindowedShape& shape, float* first) {
  return {first, shape.window[0].stride * shape.input[1], shape.window[1].stride};
}

}  // namespace

Interval PositionsInside(const WindowAxis& axis, int64_t tap, int64_t positions, int64_t length) {
  const auto first_to_reach = [&](int64_t index) {
    const int64_t distance = std::max<int64_t>(index - axis.Source(0, tap), 0);
    return std::min(CeilDiv(distance, axis.stride), positions);
  };
  return {first_to_reach(0), first_to_reach(length)};
}

Phases::Phases(const WindowedShape& shape)
    : shape_(shape), width_(shape.window[1].PhaseLength(shape.output[1])) {
  const auto& [down, along] = shape.window;
  const int64_t height = down.PhaseLength(shape.output[0]);
  for (int64_t i = 0; i < down.phases(); ++i) {
    for (int64_t j = 0; j < along.phases(); ++j, floats_ += height * width_) {
      const Interval rows = PositionsInside(down, i, height, shape.input[0]);
      const Interval columns = PositionsInside(along, j, width_, shape.input[1]);
      if (rows.size() == 0 || columns.size() == 0) continue;
      insides_.push_back(
          {rows.size(), columns.size(),
           down.Source(rows.begin, i) * shape.input[1] + along.Source(columns.begin, j),
           floats_ + rows.begin * width_ + columns.begin});
    }
  }
  for (int64_t i = 0; i < down.size; ++i) {
    for (int64_t j = 0; j < along.size; ++j) {
      const int64_t phase = i % down.phases() * along.phases() + j % along.phases();
      offsets_.push_back((phase * height + down.Shift(i)) * width_ + along.Shift(j));
    }
  }
}

Phases::Memory Phases::Prepare(std::byte* scratch, float padding) const {
  const int64_t phases = floats_ + kPlaneOverrun;
  const int64_t wide = span() + kPlaneOverrun;
  auto* input = reinterpret_cast<float*>(scratch);
  float* output = input + 2 * phases;
  std::fill_n(input, phases, padding);
  std::fill_n(output + wide, wide, 0.0F);
  return {input, input + phases, output, output + wide, output + 2 * wide};
}

void Phases::LoadInput(float* plane, float* phases) const {
  for (const Inside& inside : insides_) {
    CopyMatrix(inside.rows, inside.columns, EveryStride(shape_, plane + inside.in_plane),
               Matrix<float>{phases + inside.in_phases, width_});
  }
}

void Phases::StoreInput(float* phases, float* plane) const {
  std::fill_n(plane, input_plane(), 0.0F);
  for (const Inside& inside : insides_) {
    CopyMatrix(inside.rows, inside.columns, Matrix<float>{phases + inside.in_phases, width_},
               EveryStride(shape_, plane + inside.in_plane));
  }
}

void Phases::LoadOutput(float* plane, float* wide) const {
  const auto [rows, columns] = shape_.output;
  CopyMatrix(rows, columns, Matrix<float>{plane, columns}, Matrix<float>{wide, width_});
}

void Phases::StoreOutput(float* wide, float* plane) const {
  const auto [rows, columns] = shape_.output;
  CopyMatrix(rows, columns, Matrix<float>{wide, width_}, Matrix<float>{plane, columns});
}

}  // namespace pipeshard::cpu
