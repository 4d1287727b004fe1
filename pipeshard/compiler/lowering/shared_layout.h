// What all classes of a mesh's devices share: the slots, and the values that have the same address
// on each. Room is left for the largest tile.
#pragma once

#include <map>
#include <vector>

#include "pipeshard/compiler/lowering/mesh_code.h"

namespace pipeshard {

class SharedLayout {
 public:
  SharedLayout(const PlacedStep& placed, MeshId mesh, MeshCode& code);

  // For a bucket of weights, given by its index: where they lie, and what it needs on the way.
  SlotId WeightSlot(int bucket) const { return weight_slots_.at(bucket); }
  SlotId staging_slot() const { return staging_slot_; }
  // What the step slot holds before any class adds its own values.
  int64_t step_bytes() const { return step_bytes_; }

  // Inputs and constants get their places when a kernel first needs them.
  Address AddressOf(int value, PlanTables& tables);
  // For what one row task leaves for its microbatch until another has run.
  SlotId SavedSlot(int maker, int last_reader);

 private:
  SlotId AddSlot(proto::Buffer::Kind kind);
  Address Place(int value, SlotId slot);
  void KeepPlacedState(const Module& module, MeshId mesh);
  void AddBuckets(const PlacedStep& placed, MeshId mesh);
  void PlaceCrossings(const PartitionedStep& partition, MeshId mesh, bool in_passes);
  void PlaceSums(const Bucket& bucket, SlotId slot);
  void PlaceAmax(const Bucket& bucket, SlotId slot);
  void PlaceAccumulators(const Rounds& rounds);

  const MeshStep& step_;
  MeshCode& code_;
  DeviceTile fullest_;
  std::map<int, SlotId> weight_slots_;
  SlotId staging_slot_ = {};
  int64_t step_bytes_ = 0;
  SlotId constant_slot_ = kStateSlot;
  std::map<std::pair<int, int>, SlotId> saved_slots_;
};

}  // namespace pipeshard
