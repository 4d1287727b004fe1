// How convolutions and poolings lay out their working memory on a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "pipeshard/plan/kernels/window.h"

namespace pipeshard {

// cuDNN gets no address that is aligned to less.
inline constexpr int64_t kCudnnAlignment = 16;
// A batch is taken in parts of about this many input and output elements, which bounds the scratch.
inline constexpr int64_t kWindowedPartElements = int64_t{1} << 25;

// Whether `pad_before` on both sides, the only padding that cuDNN has, gives that many positions.
bool PadsEvenly(const WindowAxis& axis, int64_t length, int64_t positions);

// A convolution, in any direction, as cuDNN gets it: in float32.
struct CudnnLayout {
  struct Tensor {
    int64_t floats = 0;           // Of one image, or of all weights.
    std::optional<int64_t> copy;  // Where in the scratch it lies, if cuDNN cannot take the view.
  };

  int64_t images = 1;  // In each part of the batch but the last.
  // Whether the input's copy has the padding, so that cuDNN adds none.
  bool copies_padding = false;
  // Whether both operands are bfloat16, whose values tensor cores take without rounding.
  bool is_exact_in_tf32 = false;
  std::array<int64_t, 2> input_sides = {};
  Tensor input;
  Tensor weights;
  Tensor output;
  int64_t workspace_bytes = 0;  // It comes first.
  int64_t bytes = 0;
};

// None if an operand is empty, or if one image or the weights are too large for cuDNN.
std::optional<CudnnLayout> CudnnLayoutOf(const proto::Kernel& convolution,
                                         int64_t part_elements = kWindowedPartElements);

// The planes in each part of a pooling but the last. The gradient of a maximum keeps an int64 for
// each of their windows.
int64_t PooledPlanes(const WindowedShape& shape, int64_t part_elements = kWindowedPartElements);

}  // namespace pipeshard
