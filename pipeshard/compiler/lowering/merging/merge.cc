#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {

void MergeKernels(std::deque<DraftTask>& tasks, Storages& storages, const MergeOptions& options) {
  for (DraftTask& task : tasks) {
    KernelList kernels(task, storages);
    MergePeaks(kernels);
  }
  const std::set<Address> overwritten =
      options.has_one_microbatch ? OverwriteSums(tasks, storages) : std::set<Address>();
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
  // A CPU makes a value in its cache about as fast as it fetches one. A GPU would pay for the pass.
  if (!options.for_gpus) RemakeCheapValues(tasks, storages);
  if (options.for_gpus) AlignRows(tasks, storages);
  OverwriteLogits(tasks, storages);
  for (DraftTask& task : tasks) {
    if (!task.is_for_rows) continue;
    KernelList kernels(task, storages);
    // Each block passes over the weights and their gradient, which takes a GPU far longer.
    CutLogits(kernels, options.for_gpus ? 2048 : 512);
  }
  if (!overwritten.empty()) SaveInGradients(tasks, overwritten, options.scattered, storages);
}

}  // namespace pipeshard
