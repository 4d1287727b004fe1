// The results of norms and activation functions are a third of what a transformer saves, and only
// the gradients of weights read them. The backward pass has their inputs, so it makes them again.
#include <algorithm>
#include <map>
#include <set>

#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/compiler/sharding/link_facts.h"

namespace pipeshard {
namespace {

struct Sharing {
  int writers = 0;
  std::set<int> later_tasks;  // Those that use it, other than its maker.
};

std::map<int, Sharing> SharingOf(const std::deque<DraftTask>& tasks, const Storages& storages) {
  std::map<int, Sharing> all;
  for (const DraftTask& task : tasks) {
    for (const DraftKernel& kernel : task.kernels) {
      for (const Strided& view : kernel.outputs) ++all[view.storage].writers;
      for (const Strided& view : kernel.inputs) {
        if (storages[view.storage].task != task.id) all[view.storage].later_tasks.insert(task.id);
      }
    }
  }
  return all;
}

// By task: the cheap kernels of earlier tasks that each make all of a value which it alone takes.
std::map<int, std::vector<DraftKernel>> CheapMakers(const std::deque<DraftTask>& tasks,
                                                    const Storages& storages) {
  const std::map<int, Sharing> sharing = SharingOf(tasks, storages);
  std::map<int, std::vector<DraftKernel>> makers;
  for (const DraftTask& task : tasks) {
    for (const DraftKernel& kernel : task.kernels) {
      const bool is_cheap = kernel.kernel.has_norm() ||
                            (kernel.kernel.has_elementwise() && kernel.outputs.size() == 1);
      if (!task.is_for_rows || !is_cheap) continue;
      const Storage& storage = storages[kernel.outputs[0].storage];
      const auto& [writers, later_tasks] = sharing.at(kernel.outputs[0].storage);
      if (storage.task == task.id && !storage.address && storage.bytes >= kLeastRemadeBytes &&
          writers == 1 && later_tasks.size() == 1) {
        makers[*later_tasks.begin()].push_back(kernel);
      }
    }
  }
  return makers;
}

// Whether the task can read it without keeping anything more alive.
bool IsAtHand(KernelList& kernels, const Strided& view) {
  const std::optional<Address>& address = kernels.storages()[view.storage].address;
  return kernels.WritersOf(view.storage).empty() &&
         (!kernels.ReadersOf(view.storage).empty() || (address && address->slot == kStateSlot));
}

void Remake(KernelList& kernels, DraftKernel maker) {
  const int saved = maker.outputs[0].storage;
  KernelPlace first = std::ranges::min(kernels.ReadersOf(saved), {},
                                       [](KernelPlace reader) { return reader->position; });
  while (first != kernels.begin() && (std::prev(first)->position == first->position ||
                                      first->kernel.collective().joins_previous())) {
    --first;
  }
  for (Strided& view : maker.outputs) {
    const int64_t elements = kernels.storages()[view.storage].bytes / SizeOf(view.dtype);
    view.storage = kernels.Allocate({view.dtype, {elements}}).storage;
  }
  kernels.Redirect(saved, maker.outputs[0].storage);
  kernels.InsertBefore(first, std::move(maker));
  kernels.storages()[saved].last_task = kernels.storages()[saved].task;
}

}  // namespace

void RemakeCheapValues(std::deque<DraftTask>& tasks, Storages& storages) {
  for (auto& [task, makers] : CheapMakers(tasks, storages)) {
    KernelList kernels(tasks[task], storages);
    const auto is_at_hand = [&](const Strided& view) { return IsAtHand(kernels, view); };
    // The last first, since it may read what an earlier one makes.
    for (auto maker = makers.rbegin(); maker != makers.rend(); ++maker) {
      if (std::ranges::all_of(maker->inputs, is_at_hand)) Remake(kernels, std::move(*maker));
    }
    MergeSiblingPrograms(kernels);
  }
}

}  // namespace pipeshard
