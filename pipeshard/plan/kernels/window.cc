#include "pipeshard/plan/kernels/window.h"

#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

using proto::Kernel;

bool IsPooling(const Kernel& kernel) {
  return kernel.has_pooling() || kernel.has_pooling_gradient();
}

// The views that have the shapes of the forward kernel's input and output.
const proto::View& InputSide(const Kernel& kernel) {
  if (kernel.has_convolution() || kernel.has_pooling()) return kernel.inputs(0);
  return kernel.has_convolution_weight_gradient() ? kernel.inputs(1) : kernel.outputs(0);
}

const proto::View& OutputSide(const Kernel& kernel) {
  return kernel.has_convolution() || kernel.has_pooling() ? kernel.outputs(0) : kernel.inputs(0);
}

}  // namespace

bool WindowAxis::IsWithinLimits() const {
  const auto is_from = [](int64_t least, int64_t value) {
    return value >= least && value <= kMaxWindowExtent;
  };
  return is_from(1, size) && is_from(1, stride) && is_from(1, dilation) && is_from(1, extent()) &&
         is_from(-kMaxWindowExtent, pad_before) && is_from(-kMaxWindowExtent, pad_after);
}

int64_t WindowAxis::TapsInside(int64_t position, int64_t length, bool with_padding) const {
  const auto taps_before = [&](int64_t index) {
    return std::min(CeilDiv(std::max<int64_t>(index - Source(position, 0), 0), dilation), size);
  };
  return with_padding ? taps_before(length + pad_after) : taps_before(length) - taps_before(0);
}

proto::Window ToProto(const WindowAxes& axes) {
  proto::Window window;
  for (const WindowAxis& axis : axes) {
    window.add_sizes(axis.size);
    window.add_strides(axis.stride);
    window.add_dilations(axis.dilation);
    window.add_pads_before(axis.pad_before);
    window.add_pads_after(axis.pad_after);
  }
  return window;
}

const proto::Window* WindowOf(const Kernel& kernel) {
  switch (kernel.kind_case()) {
    case Kernel::kConvolution:
      return &kernel.convolution().window();
    case Kernel::kConvolutionInputGradient:
      return &kernel.convolution_input_gradient().window();
    case Kernel::kConvolutionWeightGradient:
      return &kernel.convolution_weight_gradient().window();
    case Kernel::kPooling:
      return &kernel.pooling().window();
    case Kernel::kPoolingGradient:
      return &kernel.pooling_gradient().window();
    default:
      return nullptr;
  }
}

WindowedShape WindowedShapeOf(const Kernel& kernel) {
  const proto::Window& window = *WindowOf(kernel);
  const proto::View& input = InputSide(kernel);
  const proto::View& output = OutputSide(kernel);
  WindowedShape shape;
  for (int i = 0; i < 2; ++i) {
    shape.window[i] = {window.sizes(i), window.strides(i), window.dilations(i),
                       window.pads_before(i), window.pads_after(i)};
    shape.input[i] = input.shape(input.shape_size() - 2 + i);
    shape.output[i] = output.shape(output.shape_size() - 2 + i);
  }
  shape.batch = input.shape(0);
  if (!IsPooling(kernel)) {
    shape.groups = input.shape(1);
    shape.input_channels = input.shape(2);
    shape.output_channels = output.shape(2);
  }
  return shape;
}

bool WindowFitsViews(const Kernel& kernel) {
  const proto::Window& window = *WindowOf(kernel);
  if (window.sizes_size() != 2 || window.strides_size() != 2 || window.dilations_size() != 2 ||
      window.pads_before_size() != 2 || window.pads_after_size() != 2) {
    return false;
  }
  const WindowedShape shape = WindowedShapeOf(kernel);
  for (int i = 0; i < 2; ++i) {
    const WindowAxis& axis = shape.window[i];
    if (!axis.IsWithinLimits() || shape.input[i] > kMaxImageSide) return false;
    const int64_t travel = axis.Travel(shape.input[i]);
    const int64_t moves = shape.output[i] - 1;
    const bool is_whole = travel >= 0 && moves == travel / axis.stride;
    const bool hangs_over = travel > -axis.stride && moves == CeilDiv(travel, axis.stride);
    if (!is_whole && !(IsPooling(kernel) && hangs_over)) return false;
  }
  return true;
}

}  // namespace pipeshard
