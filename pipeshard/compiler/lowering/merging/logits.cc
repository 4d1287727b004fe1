#include <algorithm>

#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {
namespace {

// The two must fill their storages alike.
bool CanTakePlaceOf(Strided gradient, const Strided& logits, const Storages& storages) {
  const bool have_one_size = storages[gradient.storage].bytes == storages[logits.storage].bytes;
  gradient.storage = logits.storage;
  return have_one_size && gradient == logits;
}

bool HasViewOf(const DraftKernel& kernel, int storage) {
  return std::ranges::count(kernel.inputs, storage, &Strided::storage) > 0 ||
         std::ranges::count(kernel.outputs, storage, &Strided::storage) > 0;
}

void OverwriteLogitsOf(DraftTask& task, const std::deque<DraftTask>& tasks,
                       const Storages& storages) {
  const auto ends_here = [&](const Storage& storage) {
    return !storage.address && storage.last_task == task.id && tasks[storage.task].is_for_rows;
  };
  for (auto kernel = task.kernels.begin(); kernel != task.kernels.end(); ++kernel) {
    if (!kernel->kernel.has_cross_entropy_gradient()) continue;
    const int logits = kernel->inputs[1].storage;
    const int gradient = kernel->outputs[0].storage;
    const auto has_logits = [&](const DraftKernel& other) { return HasViewOf(other, logits); };
    if (!ends_here(storages[logits]) || !ends_here(storages[gradient]) ||
        !CanTakePlaceOf(kernel->outputs[0], kernel->inputs[1], storages) ||
        std::any_of(kernel + 1, task.kernels.end(), has_logits)) {
      continue;
    }
    for (auto user = kernel; user != task.kernels.end(); ++user) {
      for (std::vector<Strided>* views : {&user->inputs, &user->outputs}) {
        for (Strided& view : *views)
          view.storage = view.storage == gradient ? logits : view.storage;
      }
    }
  }
}

}  // namespace

void OverwriteLogits(std::deque<DraftTask>& tasks, Storages& storages) {
  for (DraftTask& task : tasks) OverwriteLogitsOf(task, tasks, storages);
}

}  // namespace pipeshard
