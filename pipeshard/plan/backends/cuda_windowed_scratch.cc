#include "pipeshard/plan/backends/cuda_windowed_scratch.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/float_views.h"

namespace pipeshard {
namespace {

constexpr int64_t kMaxCudnnElements = int64_t{1} << 30;

// cuDNN's faster algorithms want a few times the size of their operands.
constexpr int64_t kWorkspacePerOperandByte = 8;
constexpr int64_t kLeastWorkspaceBytes = int64_t{64} << 10;
constexpr int64_t kMostWorkspaceBytes = int64_t{256} << 20;

bool IsEmpty(const proto::View& view) { return NumElements(view.shape()) == 0; }

// The size of the fewest equal parts that each have one item, or else at most `part_elements`.
int64_t ItemsPerPart(int64_t items, int64_t item_elements, int64_t part_elements) {
  const int64_t most = std::max<int64_t>(part_elements / std::max<int64_t>(item_elements, 1), 1);
  return items == 0 ? 1 : CeilDiv(items, CeilDiv(items, most));
}

void PlaceInScratch(const proto::Kernel& kernel, int64_t batch, CudnnLayout& layout) {
  const int64_t floats =
      layout.images * (layout.input.floats + layout.output.floats) + layout.weights.floats;
  layout.workspace_bytes =
      std::clamp(RoundUp(floats * kFloatBytes * kWorkspacePerOperandByte, kCudaScratchAlignment),
                 kLeastWorkspaceBytes, kMostWorkspaceBytes);
  layout.bytes = layout.workspace_bytes;
  const auto place = [&](CudnnLayout::Tensor& tensor, const proto::View& view) {
    const bool has_images = &tensor != &layout.weights;
    const int64_t bytes = tensor.floats * kFloatBytes * (has_images ? layout.images : 1);
    const int64_t step = has_images && layout.images < batch ? bytes : 0;
    const bool is_aligned = view.offset() % kCudnnAlignment == 0 && step % kCudnnAlignment == 0;
    const bool gets_padding = &tensor == &layout.input && layout.copies_padding;
    if (is_aligned && !gets_padding && !IsNarrow(view)) return;
    tensor.copy = layout.bytes;
    layout.bytes += RoundUp(bytes, kCudaScratchAlignment);
  };
  const bool to_weights = kernel.has_convolution_weight_gradient();
  place(kernel.has_convolution() ? layout.input : layout.output, kernel.inputs(0));
  place(to_weights ? layout.input : layout.weights, kernel.inputs(1));
  place(kernel.has_convolution() ? layout.output : (to_weights ? layout.weights : layout.input),
        kernel.outputs(0));
}

}  // namespace

bool PadsEvenly(const WindowAxis& axis, int64_t length, int64_t positions) {
  const int64_t travel = length + 2 * axis.pad_before - axis.extent();
  return axis.pad_before >= 0 && travel >= 0 && travel / axis.stride + 1 == positions;
}

std::optional<CudnnLayout> CudnnLayoutOf(const proto::Kernel& convolution, int64_t part_elements) {
  if (std::ranges::any_of(convolution.inputs(), IsEmpty) || IsEmpty(convolution.outputs(0))) {
    return std::nullopt;
  }
  const WindowedShape shape = WindowedShapeOf(convolution);
  CudnnLayout layout;
  layout.is_exact_in_tf32 = std::ranges::all_of(convolution.inputs(), IsNarrow);
  layout.copies_padding = !PadsEvenly(shape.window[0], shape.input[0], shape.output[0]) ||
                          !PadsEvenly(shape.window[1], shape.input[1], shape.output[1]);
  for (int i = 0; i < 2; ++i) {
    const int64_t covered =
        (shape.output[i] - 1) * shape.window[i].stride + shape.window[i].extent();
    layout.input_sides[i] = layout.copies_padding ? covered : shape.input[i];
  }
  const int64_t channels = shape.groups * shape.input_channels;
  const int64_t plane = layout.input_sides[0] * layout.input_sides[1];
  if (plane > kMaxCudnnElements / channels) return std::nullopt;
  layout.input.floats = channels * plane;
  layout.weights.floats = channels * shape.output_channels * shape.taps();
  layout.output.floats = shape.groups * shape.output_channels * shape.positions();
  if (std::max(layout.weights.floats, layout.output.floats) > kMaxCudnnElements) {
    return std::nullopt;
  }
  layout.images =
      ItemsPerPart(shape.batch, layout.input.floats + layout.output.floats, part_elements);
  PlaceInScratch(convolution, shape.batch, layout);
  return layout;
}

int64_t PooledPlanes(const WindowedShape& shape, int64_t part_elements) {
  return ItemsPerPart(shape.batch, shape.input[0] * shape.input[1] + shape.positions(),
                      part_elements);
}

int64_t CudaWindowedScratchBytes(const proto::Kernel& kernel) {
  if (kernel.has_pooling() || IsEmpty(kernel.outputs(0))) return 0;
  if (kernel.has_pooling_gradient()) {
    if (kernel.pooling_gradient().kind() != proto::Pooling::MAX) return 0;
    const WindowedShape shape = WindowedShapeOf(kernel);
    return PooledPlanes(shape) * shape.positions() * int64_t{sizeof(int64_t)};
  }
  const std::optional<CudnnLayout> layout = CudnnLayoutOf(kernel);
  return layout ? layout->bytes : 0;
}

}  // namespace pipeshard
