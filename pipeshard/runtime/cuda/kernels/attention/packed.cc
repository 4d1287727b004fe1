// cuDNN takes the documents of packed rows from tensors in which all positions of the batch follow
// each other. Models mostly have them so.
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/attention/documents.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"

namespace pipeshard::cuda {
namespace {

// The view, or else a place in the scratch for its copy.
proto::View InPackedOrder(const proto::View& view, int64_t& taken_bytes) {
  Shape shape = ShapeOf(view);
  shape.resize(4, 1);  // The statistics have no width.
  const Shape strides = PackedStrides(shape);
  proto::View copy = ViewOfScratch(taken_bytes, view.type(), ShapeOf(view));
  bool differs = false;
  for (int dim = 0; dim < view.shape_size(); ++dim) {
    copy.set_strides(dim, strides[dim]);
    differs |= shape[dim] > 1 && view.strides(dim) != strides[dim];
  }
  if (!differs) return view;
  taken_bytes += RoundUp(TypeOf(view).bytes(), kCudaScratchAlignment);
  return copy;
}

}  // namespace

// Other GPUs and widths need memory for the longest possible document times their number.
bool SuitsPacking(const AttentionViews& views, int architecture) {
  return (architecture / 10 == 9 || architecture / 10 == 10) && views.MaskVariesAlong(2) &&
         views.q.shape(2) == views.k.shape(2) && views.q.shape(2) > kLeastMeanDocument &&
         views.q.shape(3) == views.v.shape(3) && views.q.shape(3) % 16 == 0;
}

absl::StatusOr<LaunchStep> PackedAttentionStep(const proto::Kernel& kernel, const CudnnMask& mask,
                                               int64_t taken_bytes, KernelContext& context) {
  const AttentionViews views(kernel);
  proto::Kernel packed = kernel;
  std::vector<LaunchStep> steps;
  for (int i = 0; i < kernel.inputs_size(); ++i) {
    if (&kernel.inputs(i) == views.bias) continue;
    const int64_t before = taken_bytes;
    *packed.mutable_inputs(i) = InPackedOrder(kernel.inputs(i), taken_bytes);
    if (taken_bytes > before) steps.push_back(CopyStep(kernel.inputs(i), packed.inputs(i)));
  }
  const size_t attention = steps.size();
  steps.emplace_back();
  for (int i = 0; i < kernel.outputs_size(); ++i) {
    const int64_t before = taken_bytes;
    *packed.mutable_outputs(i) = InPackedOrder(kernel.outputs(i), taken_bytes);
    if (taken_bytes > before) steps.push_back(CopyStep(packed.outputs(i), kernel.outputs(i)));
  }
  ASSIGN_OR_RETURN(steps[attention], CudnnAttentionStep(packed, mask, taken_bytes, context));
  return StepOfKernel(KernelOfSteps(std::move(steps)));
}

}  // namespace pipeshard::cuda
