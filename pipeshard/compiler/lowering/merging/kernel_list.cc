#include "pipeshard/compiler/lowering/merging/kernel_list.h"

#include <algorithm>

namespace pipeshard {
namespace {

// Merging kernels that are further apart would keep more values alive, and take long to find.
constexpr int kMostKernelsBetween = 32;

}  // namespace

KernelList::KernelList(DraftTask& task, Storages& storages) : task_(task), storages_(storages) {
  for (DraftKernel& kernel : task.kernels) {
    List(kernels_.insert(end(), {std::move(kernel), static_cast<int>(kernels_.size())}));
  }
}

KernelList::~KernelList() {
  std::vector<int> positions;
  task_.kernels.clear();
  for (Entry& entry : kernels_) {
    positions.push_back(entry.position);
    task_.kernels.push_back(std::move(entry));
  }
  for (int& count : task_.kernels_after) {
    count = static_cast<int>(std::ranges::lower_bound(positions, count) - positions.begin());
  }
}

bool KernelList::IsPrivate(const Strided& view) const {
  const Storage& storage = storages_[view.storage];
  return IsFresh(view) && storage.last_task == task_.id && !storage.address;
}

KernelList::Place KernelList::OnlyWriterOf(const Strided& view) {
  const std::vector<Place>& writers = WritersOf(view.storage);
  return IsPrivate(view) && writers.size() == 1 && ReadersOf(view.storage).size() == 1 ? writers[0]
                                                                                       : end();
}

bool KernelList::IsWrittenBetween(Place first, Place last,
                                  const std::vector<Strided>& views) const {
  return IsTouched(first, last, views, /*counts_reads=*/false);
}

bool KernelList::IsUsedBetween(Place first, Place last, const std::vector<Strided>& views) const {
  return IsTouched(first, last, views, /*counts_reads=*/true);
}

Strided KernelList::Allocate(const TensorType& type) {
  Strided view = storages_.Add(type, task_.id);
  storages_[view.storage].last_task = task_.id;
  return view;
}

KernelList::Place KernelList::InsertBefore(Place place, DraftKernel kernel) {
  const Place inserted = kernels_.insert(place, {std::move(kernel), place->position});
  List(inserted);
  return inserted;
}

void KernelList::Replace(Place place, DraftKernel kernel) {
  Unlist(place);
  *kernels_.erase(place, place) = {std::move(kernel), place->position};
  List(place);
}

void KernelList::Redirect(int storage, int other) {
  while (!ReadersOf(storage).empty()) {
    const Place reader = ReadersOf(storage).front();
    DraftKernel kernel = *reader;
    for (Strided& view : kernel.inputs) {
      if (view.storage == storage) view.storage = other;
    }
    Replace(reader, std::move(kernel));
  }
}

KernelList::Place KernelList::Erase(Place place) {
  Unlist(place);
  return kernels_.erase(place);
}

bool KernelList::IsTouched(Place first, Place last, const std::vector<Strided>& views,
                           bool counts_reads) const {
  for (int count = 0; first != last; ++first, ++count) {
    if (first == end() || count == kMostKernelsBetween ||
        storages_.Overlap(first->outputs, views) ||
        (counts_reads && storages_.Overlap(first->inputs, views))) {
      return true;
    }
  }
  return false;
}

void KernelList::List(Place place) {
  for (const Strided& view : place->inputs) readers_[view.storage].push_back(place);
  for (const Strided& view : place->outputs) writers_[view.storage].push_back(place);
}

void KernelList::Unlist(Place place) {
  for (const Strided& view : place->inputs) std::erase(readers_[view.storage], place);
  for (const Strided& view : place->outputs) std::erase(writers_[view.storage], place);
}

}  // namespace pipeshard
