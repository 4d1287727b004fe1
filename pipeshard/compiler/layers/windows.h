// Ops over windows that are listed one by one, for what the pooling kernels do not give.
#pragma once

#include <vector>

#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard {

// Along one axis: for each element of the result, the positions that it reads. Padding has none.
using Windows = std::vector<std::vector<int64_t>>;

// For each axis after the channels, of a pooling from x to that shape.
std::vector<Windows> SlidingWindows(Value x, const Shape& window, const Sliding& sliding,
                                    const Shape& pooled);
// `parts` windows that cover `size` positions, as PyTorch's adaptive poolings have them.
Windows AdaptiveWindows(int64_t size, int64_t parts);

// Over x's last axes. Places count through those axes, and of equal maxima the first wins.
Sorted LargestInWindows(Value x, const std::vector<Windows>& axes);
// How many positions each has.
Value WindowSizes(Module& module, const std::vector<Windows>& axes);

// The reverse of cutting an image into patches, which are added where they overlap:
// [batch, channels x taps, positions] -> [batch, channels, image...].
Value FoldPatches(Value patches, const Shape& image, const Shape& window, const Sliding& sliding);

}  // namespace pipeshard
