// Chooses a path for attention, and says why where it is not the usual one.
#include <algorithm>

#include "pipeshard/plan/queries.h"
#include "pipeshard/runtime/cuda/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {
namespace {

// With fewer positions our kernel is as fast, and cuDNN would take a second to compile its own.
constexpr int64_t kLeastCudnnPositions = 128;

std::vector<const proto::View*> HeadTensorsOf(const AttentionViews& views) {
  std::vector<const proto::View*> tensors = {&views.q, &views.k, &views.v, views.y,
                                             views.dy, views.dq, views.dk, views.dv};
  std::erase(tensors, nullptr);
  return tensors;
}

bool HasWideRows(const proto::View* heads) {
  for (int dim = 0; dim < 3; ++dim) {
    if (heads->shape(dim) > 1 && heads->strides(dim) % kWide != 0) return false;
  }
  return heads->strides(3) == 1 && heads->shape(3) % kWide == 0 && AlignmentOfView(*heads) >= 16;
}

// What no fused kernel takes; null if there is nothing.
const char* ObstacleToFusing(const AttentionViews& views) {
  if (views.dbias != nullptr) return "its bias has a gradient";
  if (views.is_gradient() && views.statistics == nullptr) {
    return "the plan keeps no statistics for it; compile it again";
  }
  return std::ranges::all_of(HeadTensorsOf(views), HasWideRows)
             ? nullptr
             : "the rows of its heads are not dense multiples of 16 bytes";
}

bool SuitsCudnn(const AttentionViews& views) {
  return views.bias == nullptr && views.options.scale() > 0 &&
         !(views.is_gradient() && views.options.deterministic()) &&
         std::min(views.q.shape(2), views.k.shape(2)) >= kLeastCudnnPositions &&
         UsesFastPath("cudnn-attention");
}

Prepared PrepareFused(const proto::Kernel& kernel, KernelContext& context) {
  const AttentionViews views(kernel);
  if (const char* obstacle = ObstacleToFusing(views)) return absl::UnimplementedError(obstacle);
  if (SuitsCudnn(views)) {
    Prepared prepared = PrepareCudnnAttention(kernel, context);
    if (!absl::IsUnimplemented(prepared.status())) return prepared;
    context.NoteSlowPath(kernel,
                         absl::StrCat("attention takes a slower kernel than cuDNN's, since ",
                                      prepared.status().message()));
  }
  if (!UsesFastPath("flash-attention"))
    return absl::UnimplementedError("that path is switched off");
  return PrepareFlashAttention(kernel);
}

}  // namespace

Prepared PrepareAttention(const proto::Kernel& kernel, const MeshPlace& /*place*/,
                          KernelContext& context) {
  const auto suits_tensor_cores = [](const proto::View* heads) {
    return heads->type() == proto::BFLOAT16 && NumElements(heads->shape()) > 0;
  };
  if (std::ranges::all_of(HeadTensorsOf(AttentionViews(kernel)), suits_tensor_cores)) {
    Prepared prepared = PrepareFused(kernel, context);
    if (!absl::IsUnimplemented(prepared.status())) return prepared;
    context.NoteSlowPath(kernel,
                         absl::StrCat("attention is not fused, and is several times slower, since ",
                                      prepared.status().message()));
  }
  return PrepareBlockedAttention(kernel, context);
}

}  // namespace pipeshard::cuda
