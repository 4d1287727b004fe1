// What convolutions and poolings share. Their ops always slide over two axes: a sequence is an
// image of height 1.
#pragma once

#include <array>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/ir/op.h"
#include "pipeshard/plan/kernels/window.h"

namespace pipeshard {

using Sides = std::array<int64_t, 2>;

// Checks an image and what slides over it.
absl::StatusOr<WindowAxes> WindowOver(Value x, const Shape& sizes, const Sliding& sliding);

// The height and width of a checked image.
Sides SidesOf(Value x);
// The shape of an image with the batch and the rank of `x`.
Shape ImageLike(Value x, int64_t channels, const Sides& sides);

// "3x3,stride=2x2,dilation=1x1,pad=1:1x1:1".
std::string WindowToString(const WindowAxes& window);

// The elements of an input plane that the window covers at an element of the output plane.
struct Tap {
  int64_t in_window;
  int64_t in_plane;
};
std::vector<Tap> TapsAt(const WindowAxes& window, const Shape& input, const Shape& output,
                        int64_t position);

// Or one of its gradients.
bool IsConvolution(const Node& node);

// Emits a kernel over the op's operands and result, seen with these shapes. Poolings take only
// float32, so a tensor that is stored in fewer bits passes through a copy.
void EmitInFloat32(Emitter& emitter, const proto::Kernel& kernel,
                   const std::vector<Shape>& operands, const Shape& result);

}  // namespace pipeshard
