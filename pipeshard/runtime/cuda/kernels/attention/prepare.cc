// Chooses a path for attention, and says why where it is not the usual one.
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/attention/flash_attention.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"

namespace pipeshard::cuda {
namespace {

Prepared PrepareOnCudnn(const proto::Kernel& kernel, KernelContext& context) {
  const AttentionViews views(kernel);
  if (views.bias != nullptr) return PreparePaddedAttention(kernel, context);
  ASSIGN_OR_RETURN(LaunchStep step, CudnnAttentionStep(kernel, {views.options.causal()},
                                                       /*taken_bytes=*/0, context));
  return KernelOfSteps({std::move(step)});
}

bool MayUseCudnn(const AttentionViews& views) {
  return SuitsCudnn(views) && UsesFastPath("cudnn-attention") &&
         (views.bias == nullptr || (UsesFastPath("graphs") && UsesFastPath("cudnn-padding")));
}

Prepared PrepareFused(const proto::Kernel& kernel, const QueryPositions& positions,
                      KernelContext& context) {
  const AttentionViews views(kernel);
  if (const char* obstacle = ObstacleToFusing(views)) return absl::UnimplementedError(obstacle);
  if (positions.are_plain() && MayUseCudnn(views)) {
    Prepared prepared = PrepareOnCudnn(kernel, context);
    if (!absl::IsUnimplemented(prepared.status())) return prepared;
    context.NoteSlowPath(kernel,
                         absl::StrCat("attention takes a slower kernel than cuDNN's, since ",
                                      prepared.status().message()));
  }
  if (!UsesFastPath("flash-attention"))
    return absl::UnimplementedError("that path is switched off");
  return FlashKernel::Create(kernel, positions);
}

}  // namespace

Prepared PrepareBiasedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                KernelContext& context) {
  if (SuitsTensorCores(AttentionViews(kernel))) {
    Prepared prepared = PrepareFused(kernel, positions, context);
    if (!absl::IsUnimplemented(prepared.status())) return prepared;
    context.NoteSlowPath(kernel, absl::StrCat("attention is not fused, which is slower, since ",
                                              prepared.status().message()));
  }
  return PrepareBlockedAttention(kernel, positions, context);
}

Prepared PrepareAttention(const proto::Kernel& kernel, const MeshPlace& place,
                          KernelContext& context) {
  const AttentionViews views(kernel);
  const auto prepare = views.options.has_mask() ? PrepareMaskedAttention : PrepareBiasedAttention;
  return prepare(kernel, views.PositionsAt(place), context);
}

}  // namespace pipeshard::cuda
