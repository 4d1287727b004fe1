// Chooses a path for attention, and says why where it is not the usual one.
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"

namespace pipeshard::cuda {
namespace {

Prepared PrepareFused(const proto::Kernel& kernel, KernelContext& context) {
  const AttentionViews views(kernel);
  if (const char* obstacle = ObstacleToFusing(views)) return absl::UnimplementedError(obstacle);
  if (SuitsCudnn(views) && UsesFastPath("cudnn-attention")) {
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
  if (SuitsTensorCores(AttentionViews(kernel))) {
    Prepared prepared = PrepareFused(kernel, context);
    if (!absl::IsUnimplemented(prepared.status())) return prepared;
    context.NoteSlowPath(kernel, absl::StrCat("attention is not fused, which is slower, since ",
                                              prepared.status().message()));
  }
  return PrepareBlockedAttention(kernel, context);
}

}  // namespace pipeshard::cuda
