// A task's kernels, while they are being merged.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "pipeshard/compiler/lowering/values/storage.h"

namespace pipeshard {

// It takes the task's kernels, and gives them back when it ends. Every task that could read what
// this one makes must have been written.
class KernelList {
 public:
  struct Entry : DraftKernel {
    int position = 0;  // Among the task's first kernels, of the one whose place it has.
  };
  using Place = std::list<Entry>::const_iterator;

  KernelList(DraftTask& task, Storages& storages);
  KernelList(const KernelList&) = delete;
  KernelList& operator=(const KernelList&) = delete;
  ~KernelList();

  Place begin() const { return kernels_.begin(); }
  Place end() const { return kernels_.end(); }
  Storages& storages() const { return storages_; }

  // A kernel is listed once for each of its views.
  const std::vector<Place>& ReadersOf(int storage) { return readers_[storage]; }
  const std::vector<Place>& WritersOf(int storage) { return writers_[storage]; }

  // Whether the task made the storage. It then writes each element once, before any is read.
  bool IsFresh(const Strided& view) const { return storages_[view.storage].task == task_.id; }
  // And whether nothing outside the task sees it.
  bool IsPrivate(const Strided& view) const;
  // The kernel that alone writes a private storage, which has one reader; or else end().
  Place OnlyWriterOf(const Strided& view);

  // Whether a kernel from `first` up to `last` writes, or reads or writes, the views' storages.
  // They answer true if the two are far apart, or in the wrong order.
  bool IsWrittenBetween(Place first, Place last, const std::vector<Strided>& views) const;
  bool IsUsedBetween(Place first, Place last, const std::vector<Strided>& views) const;

  Strided Allocate(const TensorType& type);
  Place InsertBefore(Place place, DraftKernel kernel);
  void Replace(Place place, DraftKernel kernel);
  // Kernels read the second storage where they read the first.
  void Redirect(int storage, int other);
  // Gives the next.
  Place Erase(Place place);

 private:
  bool IsTouched(Place first, Place last, const std::vector<Strided>& views,
                 bool counts_reads) const;
  void List(Place place);
  void Unlist(Place place);

  DraftTask& task_;
  Storages& storages_;
  std::list<Entry> kernels_;
  std::map<int, std::vector<Place>> readers_;
  std::map<int, std::vector<Place>> writers_;
};

using KernelPlace = KernelList::Place;

}  // namespace pipeshard
