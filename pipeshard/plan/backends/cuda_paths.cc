#include "pipeshard/plan/backends/cuda_paths.h"

#include <algorithm>
#include <vector>

#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr int64_t kTensorCoreBytes = 16;

std::vector<const proto::View*> HeadTensorsOf(const AttentionViews& views) {
  std::vector<const proto::View*> tensors = {&views.q, &views.k, &views.v, views.y,
                                             views.dy, views.dq, views.dk, views.dv};
  std::erase(tensors, nullptr);
  return tensors;
}

// Whether each row is dense, and begins and ends at a multiple of kTensorCoreBytes.
bool HasAlignedRows(const proto::View* view) {
  static_assert(kBufferAlignment % kTensorCoreBytes == 0);
  const int64_t multiple = kTensorCoreBytes / SizeOf(ToDType(view->type()));
  const int last = view->shape_size() - 1;
  for (int dim = 0; dim < last; ++dim) {
    if (view->shape(dim) > 1 && view->strides(dim) % multiple != 0) return false;
  }
  return view->strides(last) == 1 && view->shape(last) % multiple == 0 &&
         view->offset() % kTensorCoreBytes == 0;
}

int64_t WidthOfHeads(const AttentionViews& views) {
  return std::max(views.q.shape(3), views.v.shape(3));
}

bool HoldsBytes(const proto::View& view) { return SizeOf(ToDType(view.type())) == 1; }

const char* ProductPathName(const proto::Kernel& product) {
  if (CanMultiplyBytes(product)) return "products: cuBLASLt in fp8 (widened before sm_89)";
  if (HoldsBytes(product.inputs(0)) || HoldsBytes(product.inputs(1))) {
    return "products: cuBLASLt, on widened copies of fp8";
  }
  return CudaOperandType(product) == proto::FLOAT32 ? "products: cuBLASLt in float32"
                                                    : "products: cuBLASLt in bf16";
}

const char* AttentionPathName(AttentionPath path) {
  if (path == AttentionPath::kCudnn) return "attention: cuDNN, fused";
  if (path == AttentionPath::kCudnnIfPadded)
    return "attention: cuDNN if the mask is padding or packing, else our own";
  return path == AttentionPath::kFlash ? "attention: our own, fused" : "attention: not fused";
}

}  // namespace

bool SuitsTensorCores(const AttentionViews& views) {
  return std::ranges::all_of(HeadTensorsOf(views), [](const proto::View* heads) {
    return heads->type() == proto::BFLOAT16 && NumElements(heads->shape()) > 0;
  });
}

const char* ObstacleToFusing(const AttentionViews& views) {
  if (views.dbias != nullptr) return "its bias has a gradient";
  if (views.options.has_dropout()) return "it has dropout";
  if (views.options.has_sinks()) return "it has sinks";
  if (views.options.soft_cap() > 0) return "it has a soft cap";
  if (views.is_gradient() && views.statistics == nullptr) {
    return "the plan keeps no statistics for it; compile it again";
  }
  return std::ranges::all_of(HeadTensorsOf(views), HasAlignedRows)
             ? nullptr
             : "the rows of its heads are not dense multiples of 16 bytes";
}

bool SuitsCudnn(const AttentionViews& views) {
  // With fewer, attention is a small part of a step, and cuDNN takes a second to compile a kernel.
  constexpr int64_t kLeastPositions = 128;
  const bool may_be_padding = WidthOfHeads(views) <= kMostFlashWidth && !views.MaskVariesAlong(1) &&
                              !(views.options.has_mask() && LayOutCudaMask(views).has_chunks);
  return (!views.is_masked() || may_be_padding) && views.options.scale() > 0 &&
         !views.options.has_queries() && !(views.is_gradient() && views.options.deterministic()) &&
         std::min(views.q.shape(2), views.k.shape(2)) >= kLeastPositions &&
         WidthOfHeads(views) <= kMostCudnnWidth;
}

AttentionPath AttentionPathOf(const AttentionViews& views) {
  if (!SuitsTensorCores(views) || ObstacleToFusing(views) != nullptr)
    return AttentionPath::kBlocked;
  if (SuitsCudnn(views))
    return views.is_masked() ? AttentionPath::kCudnnIfPadded : AttentionPath::kCudnn;
  return WidthOfHeads(views) <= kMostFlashWidth ? AttentionPath::kFlash : AttentionPath::kBlocked;
}

bool CanMultiplyBytes(const proto::Kernel& product) {
  const proto::View& a = product.inputs(0);
  const proto::View& b = product.inputs(1);
  return HoldsBytes(a) && HoldsBytes(b) &&
         (a.type() == proto::FLOAT8_E4M3 || b.type() == proto::FLOAT8_E4M3) &&
         *a.shape().rbegin() % kTensorCoreBytes == 0 && HasAlignedRows(&product.outputs(0));
}

bool HasAlignedExperts(const proto::Kernel& routed) {
  const RoutedShape shape(routed);
  proto::View weights = shape.weights;
  if (weights.strides(1) == 1) {
    weights.mutable_shape()->SwapElements(1, 2);
    weights.mutable_strides()->SwapElements(1, 2);
  }
  return routed.inputs(0).type() == proto::BFLOAT16 && routed.inputs(1).type() == proto::BFLOAT16 &&
         std::max(shape.slots(), shape.m()) < (1 << 30) && std::min(shape.m(), shape.n()) > 0 &&
         HasAlignedRows(&shape.x) && HasAlignedRows(&shape.y) && HasAlignedRows(&weights) &&
         shape.n() % (kTensorCoreBytes / 2) == 0;
}

const char* CudaPathName(const proto::Kernel& kernel) {
  if (kernel.has_matmul()) return ProductPathName(kernel);
  if (kernel.has_attention() || kernel.has_attention_gradient()) {
    return AttentionPathName(AttentionPathOf(AttentionViews(kernel)));
  }
  if (IsRouted(kernel))
    return HasAlignedExperts(kernel) ? "experts: our own, in large tiles"
                                     : "experts: our own, for any shape and type";
  const bool convolves = kernel.has_convolution() || kernel.has_convolution_input_gradient() ||
                         kernel.has_convolution_weight_gradient();
  return convolves ? "convolutions: cuDNN" : nullptr;
}

}  // namespace pipeshard
