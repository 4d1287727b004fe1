// Kernels are first written against storages, which have a size but no address. Which tasks touch a
// storage then decides where it lives.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/strided.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The slots that every mesh has. Those of its inputs, sums, and crossing and saved values follow.
inline constexpr SlotId kStateSlot(0);
inline constexpr SlotId kStepSlot(1);
inline constexpr SlotId kTemporarySlot(2);

struct Slot {
  // Room for `size` bytes after what the slot holds.
  int64_t Extend(int64_t size);

  proto::Buffer::Kind kind = proto::Buffer::TEMPORARY;
  int64_t bytes = 0;
};

struct Address {
  SlotId slot;
  int64_t offset = 0;

  auto operator<=>(const Address&) const = default;
};

struct Storage {
  int64_t bytes = 0;
  std::optional<Address> address = {};
  int task = -1;       // The one that made it, if any.
  int last_task = -1;  // The last one that uses it.
};

struct DraftKernel {
  proto::Kernel kernel;  // Without views.
  std::vector<Strided> inputs;
  std::vector<Strided> outputs;
};

struct DraftTask {
  int id = 0;
  bool is_bucket = false;
  bool is_for_rows = false;  // Whether it runs for each microbatch.
  SlotId temporary_slot = kTemporarySlot;
  std::vector<DraftKernel> kernels;
  std::vector<int> kernels_after = {0};  // By the count of its nodes that have been written.
};

class Storages {
 public:
  // A dense view of a new storage.
  Strided Add(const TensorType& type, int task);
  Strided AddAt(const TensorType& type, Address address);
  Storage& operator[](int storage) { return storages_[storage]; }
  const Storage& operator[](int storage) const { return storages_[storage]; }

  // Whether they have a storage in common. Those that have an address already may be two names for
  // the same bytes.
  bool Overlap(const std::vector<Strided>& some, const std::vector<Strided>& others) const;

  // Drops a kernel that writes nothing, unless other devices take part in it.
  void Append(DraftTask& task, DraftKernel kernel);

  // Asks for a place for each storage that the task leaves for later ones.
  void PlaceLasting(const DraftTask& task, const std::function<Address(const Storage&)>& place);
  // Puts the rest in its temporary slot, where storages share bytes if they are not live together.
  void PlaceTemporaries(const DraftTask& task, Slot& temporary);

  // All of its storages must have been placed.
  proto::Task Finish(const DraftTask& task) const;

 private:
  std::vector<Storage> storages_;
};

}  // namespace pipeshard
