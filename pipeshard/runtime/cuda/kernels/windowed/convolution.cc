// Convolutions. cuDNN takes the batch in parts, and gets a copy of an operand that is unaligned,
// unevenly padded or bfloat16.
#include <algorithm>

#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/windowed/cudnn_convolution.h"

namespace pipeshard::cuda {
namespace {

using Pass = ConvolutionPass;

Floats FloatsOf(const proto::View& view, const KernelArguments& arguments) {
  return {arguments.Start(view), view.type() == proto::BFLOAT16};
}

void Skip(int64_t elements, Floats& floats) {
  floats.data = static_cast<std::byte*>(floats.data) + elements * (floats.is_bfloat16 ? 2 : 4);
}

// A kernel's sizes, and its views in the roles of the forward pass.
class Operands {
 public:
  explicit Operands(const proto::Kernel& kernel) {
    Pass pass = Pass::kForward;
    if (kernel.has_convolution_input_gradient()) pass = Pass::kInputGradient;
    if (kernel.has_convolution_weight_gradient()) pass = Pass::kWeightGradient;
    const WindowedShape shape = WindowedShapeOf(kernel);
    sizes_ = {pass,        kernel.accumulate(), SlidingAxisOf(shape, 0), SlidingAxisOf(shape, 1),
              shape.batch, shape.groups,        shape.input_channels,    shape.output_channels};
    (pass == Pass::kForward ? x_ : y_) = kernel.inputs(0);
    (pass == Pass::kWeightGradient ? x_ : weights_) = kernel.inputs(1);
    (pass == Pass::kForward ? y_ : (pass == Pass::kInputGradient ? x_ : weights_)) =
        kernel.outputs(0);
  }

  const DirectConvolution& sizes() const { return sizes_; }

  DirectConvolution Bind(const KernelArguments& arguments) const {
    DirectConvolution bound = sizes_;
    bound.x = FloatsOf(x_, arguments);
    bound.weights = FloatsOf(weights_, arguments);
    bound.y = FloatsOf(y_, arguments);
    return bound;
  }

 private:
  DirectConvolution sizes_;
  proto::View x_;
  proto::View weights_;
  proto::View y_;
};

class TermByTerm : public CudaKernel {
 public:
  explicit TermByTerm(const proto::Kernel& kernel) : operands_(kernel) {}

  absl::Status Launch(const KernelArguments& arguments) const override {
    return Check(LaunchDirectConvolution(operands_.Bind(arguments), arguments.stream),
                 "launching a convolution");
  }

 private:
  Operands operands_;
};

// An operand as cuDNN gets it: in its view, or else in a copy.
class Staged {
 public:
  // `in` is the copy, without its addresses.
  Staged(Floats view, const CudnnLayout::Tensor& tensor, const PlaneCopy& in,
         const KernelArguments& arguments)
      : view_(view), in_(in), stream_(arguments.stream) {
    in_.source = view;
    in_.target = tensor.copy ? Floats{arguments.scratch + *tensor.copy} : view;
  }

  Floats data() const { return in_.target; }

  absl::Status CopyIn() const { return Copy(in_); }
  absl::Status CopyOut() const {
    return Copy({in_.planes, in_.target, in_.target_height, in_.target_width, view_,
                 in_.source_height, in_.source_width, -in_.top, -in_.left});
  }

 private:
  absl::Status Copy(const PlaneCopy& copy) const {
    if (copy.source.data == copy.target.data) return absl::OkStatus();
    return Check(LaunchPlaneCopy(copy, stream_), "launching a copy");
  }

  Floats view_;
  PlaneCopy in_;
  cudaStream_t stream_;
};

PlaneCopy PlainCopy(int64_t floats) { return {floats, {}, 1, 1, {}, 1, 1, 0, 0}; }

class OnCudnn : public CudaKernel {
 public:
  OnCudnn(const proto::Kernel& kernel, const CudnnLayout& layout)
      : operands_(kernel), layout_(layout) {}

  absl::Status Prepare(CudnnHandle& cudnn, const std::string& problem) {
    DirectConvolution part = operands_.sizes();
    const int64_t rest = part.batch % layout_.images;
    part.batch = layout_.images;
    ASSIGN_OR_RETURN(whole_part_, CudnnConvolution::Create(cudnn, part, layout_, problem));
    if (rest == 0) return absl::OkStatus();
    part.batch = rest;
    ASSIGN_OR_RETURN(last_part_, CudnnConvolution::Create(cudnn, part, layout_, problem));
    return absl::OkStatus();
  }

  absl::Status Launch(const KernelArguments& arguments) const override {
    const DirectConvolution all = operands_.Bind(arguments);
    const bool writes_weights = all.pass == Pass::kWeightGradient;
    const Staged weights(all.weights, layout_.weights, PlainCopy(layout_.weights.floats),
                         arguments);
    if (!writes_weights || all.accumulate) RETURN_IF_ERROR(weights.CopyIn());
    const int64_t image = all.groups * all.input_channels * all.down.input * all.along.input;
    for (int64_t first = 0; first < all.batch; first += layout_.images) {
      DirectConvolution part = all;
      part.batch = std::min(layout_.images, all.batch - first);
      part.accumulate = writes_weights && (all.accumulate || first > 0);
      Skip(first * image, part.x);
      Skip(first * layout_.output.floats, part.y);
      part.weights = weights.data();
      RETURN_IF_ERROR(LaunchPart(part, arguments));
    }
    return writes_weights ? weights.CopyOut() : absl::OkStatus();
  }

 private:
  PlaneCopy InputCopy(const DirectConvolution& part) const {
    return {.planes = part.batch * part.groups * part.input_channels,
            .source_height = part.down.input,
            .source_width = part.along.input,
            .target_height = static_cast<int>(layout_.input_sides[0]),
            .target_width = static_cast<int>(layout_.input_sides[1]),
            .top = layout_.copies_padding ? part.down.pad_before : 0,
            .left = layout_.copies_padding ? part.along.pad_before : 0};
  }

  absl::Status LaunchPart(DirectConvolution part, const KernelArguments& arguments) const {
    const Staged x(part.x, layout_.input, InputCopy(part), arguments);
    const Staged y(part.y, layout_.output, PlainCopy(part.batch * layout_.output.floats),
                   arguments);
    if (part.pass != Pass::kInputGradient) RETURN_IF_ERROR(x.CopyIn());
    if (part.pass != Pass::kForward) RETURN_IF_ERROR(y.CopyIn());
    part.x = x.data();
    part.y = y.data();
    const CudnnConvolution& call = part.batch == layout_.images ? *whole_part_ : *last_part_;
    RETURN_IF_ERROR(call.Launch(part, arguments.scratch, arguments.stream));
    if (part.pass == Pass::kWeightGradient) return absl::OkStatus();
    return (part.pass == Pass::kForward ? y : x).CopyOut();
  }

  Operands operands_;
  CudnnLayout layout_;
  std::unique_ptr<CudnnConvolution> whole_part_;
  std::unique_ptr<CudnnConvolution> last_part_;  // If it has fewer images.
};

}  // namespace

Prepared PrepareConvolutionIn(const std::optional<CudnnLayout>& layout, const proto::Kernel& kernel,
                              KernelContext& context) {
  if (layout) {
    ASSIGN_OR_RETURN(CudnnHandle* const cudnn, context.Shared<CudnnHandle>());
    auto on_cudnn = std::make_unique<OnCudnn>(kernel, *layout);
    const absl::Status prepared = on_cudnn->Prepare(*cudnn, ProblemOf(kernel));
    if (prepared.ok()) return on_cudnn;
    if (!absl::IsUnimplemented(prepared)) return prepared;
  }
  if (NumElements(kernel.inputs(0).shape()) > 0 && NumElements(kernel.outputs(0).shape()) > 0) {
    context.NoteSlowPath(kernel, "cuDNN refuses a convolution, so a far slower kernel computes it");
  }
  return std::make_unique<TermByTerm>(kernel);
}

Prepared PrepareConvolution(const proto::Kernel& kernel, const MeshPlace& /*place*/,
                            KernelContext& context) {
  return PrepareConvolutionIn(CudnnLayoutOf(kernel), kernel, context);
}

}  // namespace pipeshard::cuda
