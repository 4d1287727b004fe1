#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {

void MergeKernels(std::deque<DraftTask>& tasks, Storages& storages, const MergeOptions& options) {
  for (DraftTask& task : tasks) {
    KernelList kernels(task, storages);
    MergePeaks(kernels);
  }
  if (options.has_one_microbatch) OverwriteSums(tasks, storages);
  for (DraftTask& task : tasks) {
    KernelList kernels(task, storages);
    FoldSums(kernels);
    InlinePrograms(kernels);
    MergeSiblingPrograms(kernels);
    RedirectAttention(kernels);
    MergeNormGradients(kernels);
    MergeSumsOfSquares(kernels);
    if (!task.is_for_rows) MergeUpdates(kernels);
  }
  if (options.for_gpus) AlignRows(tasks, storages);
  OverwriteLogits(tasks, storages);
}

}  // namespace pipeshard
