// Lowers all tasks of one mesh, and lays out the slots that they use.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pipeshard/compiler/lowering/buckets.h"
#include "pipeshard/compiler/lowering/device_tile.h"
#include "pipeshard/compiler/lowering/plan_tables.h"
#include "pipeshard/compiler/lowering/values/storage.h"
#include "pipeshard/compiler/partition/mesh_step.h"

namespace pipeshard {

// A step with every choice made.
struct PlacedStep {
  const Module& module;
  const Pipeline& pipeline;
  const PartitionedStep& partition;
  const PassOrders& orders;
};

// An entry of the plan's tasks for each class of devices.
using TaskVariants = std::vector<int>;

struct RowTaskCode {
  TaskVariants whole;
  // For the first or the last microbatch: the same in parts, with one of its buckets between each
  // two.
  std::vector<TaskVariants> parts;
};

struct BucketCode {
  Bucket bucket;
  TaskVariants variants;
};

struct MeshCode {
  DeviceClasses classes;
  IdVector<SlotId, Slot> slots;
  // By value: where inputs, state, accumulators and what is sent or received lie, on every device.
  std::map<int, Address> addresses;
  std::map<SlotId, int> input_of_slot;  // The value.
  std::map<int, Address> constants;     // By entry of the plan's state.
  std::vector<SlotId> leading_slots;    // Whose buffers must be the mesh's first, in this order.
  SlotId norm_slot = {};
  int64_t scratch_bytes = 0;

  TaskVariants create_state;
  std::vector<TaskVariants> once;  // By round.
  std::map<int64_t, std::vector<RowTaskCode>>
      for_rows;  // By the rows of a microbatch, and by row task.
  std::vector<BucketCode> buckets;
};

MeshCode LowerMesh(const PlacedStep& step, MeshId mesh, PlanTables& tables);

// Whether any of its devices is a CPU; or else, whether any is a GPU.
bool HasDevices(const VirtualMesh& mesh, bool cpus);

}  // namespace pipeshard
