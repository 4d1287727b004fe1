// With one microbatch, a gradient's memory is free until the backward pass writes it. By then the
// activations of later layers are spent, so they can lie there.
#include <algorithm>
#include <map>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Ranges of slots, joined where they touch.
class FreeRanges {
 public:
  void Add(Address begin, int64_t bytes) {
    auto range = ends_.emplace(begin, begin.offset + bytes).first;
    if (range != ends_.begin() && Join(std::prev(range)))
      range = std::prev(ends_.upper_bound(begin));
    Join(range);
  }

  std::optional<Address> Take(int64_t bytes) {
    for (auto range = ends_.begin(); range != ends_.end(); ++range) {
      const Address taken = {range->first.slot, RoundUp(range->first.offset, kBufferAlignment)};
      const int64_t end = range->second;
      if (taken.offset + bytes > end) continue;
      ends_.erase(range);
      if (taken.offset + bytes < end) ends_[{taken.slot, taken.offset + bytes}] = end;
      return taken;
    }
    return std::nullopt;
  }

 private:
  using Ends = std::map<Address, int64_t>;

  bool Join(Ends::iterator range) {
    const auto next = std::next(range);
    if (next == ends_.end() || next->first != Address{range->first.slot, range->second})
      return false;
    range->second = next->second;
    ends_.erase(next);
    return true;
  }

  Ends ends_;
};

// The kernels that touch a storage.
struct Uses {
  const DraftKernel* first = nullptr;
  const DraftKernel* last = nullptr;
  int task = -1;         // Of these two, which is not the storage's maker.
  bool is_plain = true;  // No further task has it, and no collective, which may still be in flight.
};

std::map<int, Uses> UsesOf(const std::deque<DraftTask>& tasks, const Storages& storages) {
  std::map<int, Uses> all;
  for (const DraftTask& task : tasks) {
    for (const DraftKernel& kernel : task.kernels) {
      for (const auto* views : {&kernel.inputs, &kernel.outputs}) {
        for (const Strided& view : *views) {
          if (!task.is_for_rows || storages[view.storage].task == task.id) continue;
          Uses& uses = all.try_emplace(view.storage, Uses{&kernel, &kernel, task.id}).first->second;
          uses.last = &kernel;
          uses.is_plain &= uses.task == task.id && !kernel.kernel.has_collective();
        }
      }
    }
  }
  return all;
}

}  // namespace

void SaveInGradients(const std::deque<DraftTask>& tasks, const std::set<Address>& overwritten,
                     const ScatteredSums& scattered, Storages& storages) {
  const std::map<int, Uses> all = UsesOf(tasks, storages);
  // By task, and from its end back: where a gradient begins or an activation ends. At one kernel,
  // the activation comes first.
  using Event = std::tuple<const DraftKernel*, bool, int>;
  std::map<int, std::vector<Event>> events;
  std::map<Address, int> names;
  for (const auto& [id, uses] : all) {
    if (storages[id].address) ++names[*storages[id].address];
  }
  for (const auto& [id, uses] : all) {
    const Storage& storage = storages[id];
    if (!uses.is_plain || storage.bytes == 0) continue;
    if (!storage.address && tasks[storage.task].is_for_rows) {
      events[uses.task].emplace_back(uses.last, true, id);
    } else if (storage.address && overwritten.contains(*storage.address) &&
               names[*storage.address] == 1) {
      events[uses.task].emplace_back(uses.first, false, id);
    }
  }
  for (auto& [task, own] : events) {
    std::ranges::sort(own, std::greater());
    FreeRanges free;
    for (const auto& [kernel, is_activation, id] : own) {
      Storage& storage = storages[id];
      if (is_activation) {
        storage.address = free.Take(storage.bytes);
        continue;
      }
      free.Add(*storage.address, storage.bytes);
      if (const auto tile = scattered.find(*storage.address); tile != scattered.end())
        free.Add(*tile->second.address, tile->second.bytes);
    }
  }
}

}  // namespace pipeshard
