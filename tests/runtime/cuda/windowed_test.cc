// What the kernel suite does not reach: batches in parts, unaligned operands, and any padding.
#include "pipeshard/runtime/cuda/kernels/windowed/windowed.h"

#include "tests/runtime/cuda/against_cpu.h"

namespace pipeshard::cuda {
namespace {

class WindowTest : public AgainstCpu {
 protected:
  // Half of them are padded evenly and are not dilated.
  WindowedShape RandomShape(bool may_hang_over) {
    WindowedShape shape = {.batch = Pick(1, 5),
                           .groups = Pick(1, 2),
                           .input_channels = Pick(1, 3),
                           .output_channels = Pick(1, 3)};
    const bool is_plain = Pick(0, 1) == 0;
    for (int dim = 0; dim < 2; ++dim) {
      WindowAxis& axis = shape.window[dim];
      axis = {Pick(1, 3), Pick(1, 3), Pick(1, 2), Pick(-2, 4), Pick(-2, 4)};
      if (is_plain) axis = {axis.size, axis.stride, 1, axis.size / 2, axis.size / 2};
      shape.input[dim] = Pick(9, 12);
      const int64_t extra = may_hang_over && Pick(0, 3) == 0 ? axis.stride - 1 : 0;
      shape.output[dim] = (axis.Travel(shape.input[dim]) + extra) / axis.stride + 1;
    }
    return shape;
  }

  proto::View Dense(const Shape& shape) {
    return NewView(shape, DenseStrides(shape), Pick(0, 3) == 0 ? Pick(1, 3) : 0);
  }

  // The view's floats then read as bfloat16 values, each after a zero.
  void MaybeNarrow(proto::View& view) {
    if (Pick(0, 2) == 0) view.set_type(proto::BFLOAT16);
  }

  proto::Kernel ConvolutionOf(const WindowedShape& s, ConvolutionPass pass) {
    const proto::View x = Dense({s.batch, s.groups, s.input_channels, s.input[0], s.input[1]});
    const proto::View y = Dense({s.batch, s.groups, s.output_channels, s.output[0], s.output[1]});
    const proto::View weights =
        Dense({s.groups, s.output_channels, s.input_channels, s.window[0].size, s.window[1].size});
    proto::Kernel kernel;
    const auto set = [&](proto::Convolution* kind, const std::array<proto::View, 3>& views) {
      *kind->mutable_window() = ToProto(s.window);
      kernel.mutable_inputs()->Assign(views.begin(), views.begin() + 2);
      *kernel.add_outputs() = views[2];
    };
    if (pass == ConvolutionPass::kForward) {
      set(kernel.mutable_convolution(), {x, weights, y});
    } else if (pass == ConvolutionPass::kInputGradient) {
      set(kernel.mutable_convolution_input_gradient(), {y, weights, x});
    } else {
      set(kernel.mutable_convolution_weight_gradient(), {y, x, weights});
      kernel.set_accumulate(Pick(0, 1) == 0);
    }
    for (proto::View& input : *kernel.mutable_inputs()) MaybeNarrow(input);
    if (!kernel.accumulate()) MaybeNarrow(*kernel.mutable_outputs(0));
    return kernel;
  }

  proto::Kernel PoolingOf(const WindowedShape& s, proto::Pooling::Kind kind, bool is_forward) {
    proto::Kernel kernel;
    proto::Pooling& pooling =
        is_forward ? *kernel.mutable_pooling() : *kernel.mutable_pooling_gradient();
    pooling.set_kind(kind);
    *pooling.mutable_window() = ToProto(s.window);
    *(is_forward ? kernel.add_outputs() : kernel.add_inputs()) =
        Dense({s.batch, s.output[0], s.output[1]});
    const size_t before_x = floats_.size();
    *kernel.add_inputs() = Dense({s.batch, s.input[0], s.input[1]});
    for (size_t i = before_x; kind == proto::Pooling::MAX && i < floats_.size(); ++i) {
      if (floats_[i] < 0) floats_[i] = Pick(0, 15) == 0 ? NAN : -INFINITY;
    }
    if (!is_forward) *kernel.add_outputs() = Dense({s.batch, s.input[0], s.input[1]});
    return kernel;
  }
};

TEST_F(WindowTest, ConvolvesOnCudnnInParts) {
  for (int round = 0; round < 240; ++round) {
    const WindowedShape shape = RandomShape(/*may_hang_over=*/false);
    const proto::Kernel kernel = ConvolutionOf(shape, static_cast<ConvolutionPass>(round % 3));
    const std::optional<CudnnLayout> layout = CudnnLayoutOf(kernel, Pick(1, 2000));
    ASSERT_TRUE(layout.has_value());
    ASSERT_NO_FATAL_FAILURE(
        ExpectSame(kernel, PrepareConvolutionIn(layout, kernel, context_), layout->bytes));
    // The stand-in spoils the workspace, which our own kernels leave alone.
    if (shape.window[0].dilation == 1 && shape.window[1].dilation == 1) {
      EXPECT_EQ(scratch_[0], std::byte{0xff});
    }
  }
}

TEST_F(WindowTest, ConvolvesTermByTermIfCudnnLacksItsWorkspace) {
  for (int round = 0; round < 60; ++round) {
    const proto::Kernel kernel = ConvolutionOf(RandomShape(/*may_hang_over=*/false),
                                               static_cast<ConvolutionPass>(round % 3));
    std::optional<CudnnLayout> layout = CudnnLayoutOf(kernel);
    layout->workspace_bytes = 0;
    if (kernel.has_convolution()) layout.reset();  // One of its algorithms needs none.
    ASSERT_NO_FATAL_FAILURE(ExpectSame(kernel, PrepareConvolutionIn(layout, kernel, context_)));
  }
}

TEST_F(WindowTest, PoolsInParts) {
  for (int round = 0; round < 240; ++round) {
    const WindowedShape shape = RandomShape(/*may_hang_over=*/true);
    const proto::Kernel kernel =
        PoolingOf(shape, static_cast<proto::Pooling::Kind>(round % 3), round % 2 == 0);
    const int64_t planes = Pick(1, shape.batch);
    ASSERT_NO_FATAL_FAILURE(ExpectSame(kernel, PreparePoolingBy(planes, kernel, context_),
                                       planes * shape.positions() * sizeof(int64_t)));
  }
}

}  // namespace
}  // namespace pipeshard::cuda
