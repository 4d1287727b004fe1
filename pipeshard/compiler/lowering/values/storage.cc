#include "pipeshard/compiler/lowering/values/storage.h"

#include <algorithm>
#include <map>
#include <utility>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

template <typename Visit>
void ForEachStorage(const DraftKernel& kernel, const Visit& visit) {
  for (const Strided& view : kernel.inputs) visit(view.storage);
  for (const Strided& view : kernel.outputs) visit(view.storage);
}

// A collective that runs beside its task may read until its result is first needed.
void KeepWhileInFlight(const DraftTask& task, std::map<int, const DraftKernel*>& last_use) {
  std::map<int, int> sources;  // By the storage of a result that is on its way.
  const auto keep = [&](int source, const DraftKernel& until) {
    const auto use = last_use.find(source);
    if (use != last_use.end()) use->second = std::max(use->second, &until);
  };
  for (const DraftKernel& kernel : task.kernels) {
    ForEachStorage(kernel, [&](int id) {
      if (const auto arrived = sources.extract(id)) keep(arrived.mapped(), kernel);
    });
    if (kernel.kernel.collective().runs_beside())
      sources[kernel.outputs[0].storage] = kernel.inputs[0].storage;
  }
  for (const auto& [result, source] : sources) keep(source, task.kernels.back());
}

// Hands out the lowest gap that fits, so that a task keeps to the bytes that are in the cache.
class FirstFit {
 public:
  int64_t Take(int64_t bytes) {
    int64_t offset = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - offset >= bytes) break;
      offset = end;
    }
    taken_[offset] = offset + RoundUp(bytes, kBufferAlignment);
    return offset;
  }
  void Return(int64_t offset) { taken_.erase(offset); }

 private:
  std::map<int64_t, int64_t> taken_;
};

}  // namespace

int64_t Slot::Extend(int64_t size) {
  const int64_t offset = RoundUp(bytes, kBufferAlignment);
  bytes = offset + size;
  return offset;
}

Strided Storages::Add(const TensorType& type, int task) {
  storages_.push_back({.bytes = type.bytes(), .task = task});
  return Strided::Dense(type, static_cast<int>(storages_.size()) - 1);
}

Strided Storages::AddAt(const TensorType& type, Address address) {
  Strided view = Add(type, -1);
  storages_.back().address = address;
  return view;
}

bool Storages::Overlap(const std::vector<Strided>& some, const std::vector<Strided>& others) const {
  for (const Strided& one : some) {
    for (const Strided& other : others) {
      const Storage& a = storages_[one.storage];
      const Storage& b = storages_[other.storage];
      if (&a == &b || (a.address && b.address && a.address->slot == b.address->slot &&
                       a.address->offset < b.address->offset + b.bytes &&
                       b.address->offset < a.address->offset + a.bytes)) {
        return true;
      }
    }
  }
  return false;
}

void Storages::Append(DraftTask& task, DraftKernel kernel) {
  if (!kernel.kernel.has_collective() &&
      std::ranges::all_of(kernel.outputs,
                          [](const Strided& view) { return NumElements(view.shape) == 0; })) {
    return;
  }
  ForEachStorage(kernel, [&](int id) { storages_[id].last_task = task.id; });
  task.kernels.push_back(std::move(kernel));
}

void Storages::PlaceLasting(const DraftTask& task,
                            const std::function<Address(const Storage&)>& place) {
  for (const DraftKernel& kernel : task.kernels) {
    ForEachStorage(kernel, [&](int id) {
      Storage& storage = storages_[id];
      const bool outlives_task = storage.task == task.id && storage.last_task != task.id;
      if (!storage.address && outlives_task && storage.bytes > 0) storage.address = place(storage);
    });
  }
}

void Storages::PlaceTemporaries(const DraftTask& task, Slot& temporary) {
  std::map<int, const DraftKernel*> last_use;
  for (const DraftKernel& kernel : task.kernels) {
    ForEachStorage(kernel, [&](int id) {
      if (!storages_[id].address && storages_[id].bytes > 0) last_use[id] = &kernel;
    });
  }
  KeepWhileInFlight(task, last_use);
  std::vector<std::vector<int>> ending(task.kernels.size());
  for (const auto& [id, kernel] : last_use) ending[kernel - task.kernels.data()].push_back(id);
  FirstFit memory;
  std::vector<int64_t> finished;
  for (const DraftKernel& kernel : task.kernels) {
    // The collectives of a batch run at once.
    if (!kernel.kernel.collective().joins_previous()) {
      for (int64_t offset : std::exchange(finished, {})) memory.Return(offset);
    }
    ForEachStorage(kernel, [&](int id) {
      Storage& storage = storages_[id];
      if (storage.address || storage.bytes == 0) return;
      storage.address = {task.temporary_slot, memory.Take(storage.bytes)};
      temporary.bytes = std::max(temporary.bytes, storage.address->offset + storage.bytes);
    });
    for (const int id : ending[&kernel - task.kernels.data()])
      finished.push_back(storages_[id].address->offset);
  }
}

proto::Task Storages::Finish(const DraftTask& task) const {
  const auto placed = [&](const Strided& view) {
    // A bucket runs beside the passes, so it must not even name their temporary slot.
    if (NumElements(view.shape) == 0 && !task.is_bucket) return view.At(task.temporary_slot, 0);
    const Address address = storages_[view.storage].address.value();
    return view.At(address.slot, address.offset);
  };
  proto::Task message;
  for (const DraftKernel& draft : task.kernels) {
    proto::Kernel& kernel = *message.add_kernels() = draft.kernel;
    for (const Strided& view : draft.inputs) *kernel.add_inputs() = placed(view);
    for (const Strided& view : draft.outputs) *kernel.add_outputs() = placed(view);
  }
  return message;
}

}  // namespace pipeshard
