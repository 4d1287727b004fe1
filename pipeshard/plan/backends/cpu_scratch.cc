#include "pipeshard/plan/backends/cpu_scratch.h"

#include <algorithm>
#include <bit>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/kernels/bounds.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Padded copies of one head's keys and values, and of a block of queries and scores; for a
// gradient, twice. A soft cap and dropout each keep a factor for each score.
int64_t AttentionBytes(const AttentionViews& views) {
  const int64_t length = RoundUp(views.k.shape(2), kAttentionBlock);
  const int64_t widths =
      RoundUp(views.k.shape(3), kAttentionBlock) + RoundUp(views.v.shape(3), kAttentionBlock);
  const int64_t copies = length * widths + kAttentionBlock * (length + 2 * widths);
  const int64_t factors =
      (views.options.soft_cap() > 0 ? 1 : 0) + (views.options.has_dropout() ? 1 : 0);
  return MaskScratch(views).bytes() +
         ((views.is_gradient() ? 2 : 1) * copies + factors * length * kAttentionBlock) *
             kFloatBytes;
}

// A register of the widest type for each value, and a pointer to it.
int64_t ElementwiseBytes(int64_t values) {
  return values * (kElementwiseBlock + 1) * int64_t{sizeof(int64_t)};
}

// A panel of b, a block of a and, if the result is bfloat16, a block of that.
int64_t MatMulFloats(const proto::Kernel& kernel) {
  const proto::View& result = kernel.outputs(0);
  const int64_t panel = kMatMulPanelRows * kMatMulPanelColumns;
  const int last = result.shape_size() - 1;
  const int64_t rows = std::min(result.shape(last - 1), kMatMulBlockRows);
  const int64_t columns = IsNarrow(result) ? std::min(result.shape(last), kMatMulBlockColumns) : 0;
  return panel + rows * CopiedRowFloats(kernel.inputs(0).shape(last)) +
         RoundUp(rows * columns, kMatMulPadding);
}

// For single planes: the phases of the input and of its gradient, and three results with rows as
// wide as theirs.
int64_t WindowedFloats(const WindowedShape& shape) {
  if (!shape.IsPlanewise()) {
    const ConvolutionScratch parts(shape);
    return parts.panel + parts.box + parts.sums;
  }
  const auto& [down, along] = shape.window;
  const int64_t width = along.PhaseLength(shape.output[1]);
  const int64_t phases = down.phases() * along.phases() * down.PhaseLength(shape.output[0]) * width;
  return 2 * (phases + kPlaneOverrun) + 3 * (shape.output[0] * width + kPlaneOverrun);
}

// A float32 copy of each bfloat16 operand.
int64_t WidenedBytes(const proto::Kernel& kernel) {
  int64_t bytes = 0;
  for (const auto* views : {&kernel.inputs(), &kernel.outputs()}) {
    for (const proto::View& view : *views) {
      if (IsNarrow(view))
        bytes += RoundUp(NumElements(view.shape()) * kFloatBytes, kBufferAlignment);
    }
  }
  return bytes;
}

int64_t StagingBytesOfAll(const proto::Kernel& kernel) {
  int64_t bytes = 0;
  for (const proto::View& view : kernel.inputs()) bytes += StagingBytes(view);
  for (const proto::View& view : kernel.outputs()) bytes += StagingBytes(view);
  return bytes;
}

}  // namespace

int64_t SpreadRowFloats(int64_t columns) {
  return (CeilDiv(columns, kMatMulPadding) | 1) * kMatMulPadding;
}

int64_t SelectionBytes(const proto::Kernel& product) {
  const proto::View* const live = ProductLive(product);
  return live == nullptr ? 0 : RoundUp(live->shape(0) * int64_t{sizeof(int64_t)}, kBufferAlignment);
}

int64_t CopiedRowFloats(int64_t depth) {
  return SpreadRowFloats(std::min(depth, kMatMulPanelRows));
}

ConvolutionScratch::ConvolutionScratch(const WindowedShape& shape)
    : panel(kConvolutionPanelRows * kMatMulPanelColumns) {
  constexpr int64_t kWidestPatch = 2 * kMatMulPadding;
  const int64_t channels = std::max(shape.input_channels, shape.output_channels);
  const int64_t plane = std::max(shape.positions(), shape.input[0] * shape.input[1]);
  const int64_t positions = std::min(kConvolutionPositions, shape.batch * plane);
  // A panel's terms may begin and end in the middle of a channel.
  const int64_t terms = std::min(channels * shape.taps(), kMatMulPanelRows + 2 * shape.taps());
  const int64_t padding = 2 * kMatMulPadding * std::min(channels, terms);
  // A 1x1 window may be a plain product, whose block of a lies where the box would.
  const int64_t block = shape.taps() == 1 ? std::min(channels, kMatMulBlockRows) : 0;
  box = std::max(RoundUp(terms * positions + padding, kMatMulPadding),
                 block * CopiedRowFloats(channels));
  sums = std::max(positions, std::min(terms, kMatMulPanelRows)) *
         SpreadRowFloats(RoundUp(channels, kWidestPatch));
}

MaskScratch::MaskScratch(const AttentionViews& views) {
  if (!views.is_masked()) return;
  const int64_t cells = CeilDiv(views.k.shape(2), kAttentionBlock);
  const int64_t inputs = std::max<int64_t>(std::ssize(views.mask), 1);
  const int64_t values = inputs + views.options.mask().steps_size();
  leaves = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(cells)));
  registers = values * kAttentionBlock * kAttentionBlock * int64_t{sizeof(int64_t)};
  addends = cells * kAttentionBlock * kAttentionBlock * kFloatBytes;
  trees = RoundUp(inputs * 2 * leaves * int64_t{sizeof(Bounds)}, kBufferAlignment);
  bounds = RoundUp(values * int64_t{sizeof(Bounds)}, kBufferAlignment);
  runs = RoundUp(cells * kRunBytes, kBufferAlignment);
}

RoutedScratch::RoutedScratch(const RoutedShape& shape) {
  const auto bytes = [](int64_t floats) { return RoundUp(floats * kFloatBytes, kBufferAlignment); };
  const int64_t rows = std::min(shape.slots(), kRoutedRows);
  const int64_t copy = shape.is_gradient
                           ? std::min(shape.m(), kMatMulBlockRows) * CopiedRowFloats(rows)
                           : rows * CopiedRowFloats(shape.m());
  product = bytes(kMatMulPanelRows * kMatMulPanelColumns + copy);
  y_rows = bytes(rows * SpreadRowFloats(shape.n()));
  sums = shape.sums_slots() && IsNarrow(shape.y) ? bytes(shape.tokens * shape.n()) : 0;
  order = (shape.held() + 1 + shape.slots()) * int64_t{sizeof(int64_t)};
}

int64_t StagingBytes(const proto::View& view) {
  if (!IsNarrow(view)) return 0;
  return RoundUp(std::max(*view.shape().rbegin(), kStagingBlock) * kFloatBytes, kBufferAlignment);
}

int64_t CpuScratchBytes(const proto::Kernel& kernel) {
  switch (kernel.kind_case()) {
    case proto::Kernel::kElementwise:
      return ElementwiseBytes(kernel.inputs_size() + kernel.elementwise().steps_size());
    case proto::Kernel::kTakeTile:
      return ElementwiseBytes(1);
    case proto::Kernel::kMatmul:
      return SelectionBytes(kernel) + MatMulFloats(kernel) * kFloatBytes;
    case proto::Kernel::kAttention:
    case proto::Kernel::kAttentionGradient:
      return AttentionBytes(AttentionViews(kernel));
    case proto::Kernel::kConvolution:
    case proto::Kernel::kConvolutionInputGradient:
    case proto::Kernel::kConvolutionWeightGradient:
    case proto::Kernel::kPooling:
    case proto::Kernel::kPoolingGradient:
      return WidenedBytes(kernel) + WindowedFloats(WindowedShapeOf(kernel)) * kFloatBytes;
    case proto::Kernel::kSort:
      return StagingBytesOfAll(kernel) + kernel.inputs(0).shape(1) * int64_t{sizeof(int64_t)};
    case proto::Kernel::kRoutedProduct:
    case proto::Kernel::kRoutedWeightGradient: {
      const RoutedScratch parts((RoutedShape(kernel)));
      return parts.product + parts.y_rows + parts.sums + parts.order;
    }
    case proto::Kernel::kCollective:
      return 0;
    default:
      return StagingBytesOfAll(kernel);
  }
}

}  // namespace pipeshard
