// Kernels are first written against storages, which have a size but no address. Which tasks touch a
// storage then decides where it lives.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pipeshard/compiler/strided.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The slots that every stage has. Those of its inputs, sums and crossing values follow.
enum FixedSlot : int { kStateSlot, kStepSlot, kTemporarySlot, kSavedSlot };

struct Slot {
  // Room for `size` bytes after what the slot holds.
  int64_t Extend(int64_t size);

  proto::Buffer::Kind kind = proto::Buffer::TEMPORARY;
  int64_t bytes = 0;
};

struct Address {
  int slot = 0;
  int64_t offset = 0;
};

struct Storage {
  int64_t bytes = 0;
  std::optional<Address> address = {};
  int task = -1;  // The one that made it, if any.
  bool outlives_task = false;
};

struct DraftKernel {
  proto::Kernel kernel;  // Without views.
  std::vector<Strided> inputs;
  std::vector<Strided> outputs;
};

struct DraftTask {
  int id = 0;
  std::vector<DraftKernel> kernels;
};

class Storages {
 public:
  // A dense view of a new storage.
  Strided Add(const TensorType& type, int task);
  Strided AddAt(const TensorType& type, Address address);
  Storage& operator[](int storage) { return storages_[storage]; }

  // Drops a kernel that writes nothing.
  void Append(DraftTask& task, DraftKernel kernel);

  // Puts what the task leaves for later ones at the end of a slot.
  void PlaceLasting(const DraftTask& task, int slot_index, Slot& slot);
  // Puts the rest in the temporary slot, where storages share bytes if they are not live together.
  void PlaceTemporaries(const DraftTask& task, Slot& temporary);

  // All of its storages must have been placed.
  proto::Task Finish(const DraftTask& task) const;

 private:
  std::vector<Storage> storages_;
};

}  // namespace pipeshard
