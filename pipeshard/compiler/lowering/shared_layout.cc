#include "pipeshard/compiler/lowering/shared_layout.h"

#include <algorithm>

#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

using proto::Buffer;

SharedLayout::SharedLayout(const PlacedStep& placed, MeshId mesh, MeshCode& code)
    : step_(placed.partition.meshes[mesh]),
      code_(code),
      fullest_(DeviceTile::Of(placed.pipeline, mesh, 0, 0)),
      buckets_(FillBuckets(step_, placed.orders[mesh], fullest_,
                           placed.pipeline.meshes[mesh].devices.size())) {
  code.slots = {{Buffer::STATE}, {Buffer::STEP}, {Buffer::TEMPORARY}};
  if (placed.module.tables().has_placed_state()) {
    KeepPlacedState(placed.module, mesh);
  } else {
    for (const HeldState& state : step_.state) Place(state.value, kStateSlot);
  }
  for (const StepFetch& fetch : step_.fetches) {
    if (!code.addresses.contains(fetch.value)) Place(fetch.value, kStepSlot);
  }
  for (const StepYield& yield : step_.yields) {
    if (!code.addresses.contains(yield.value)) Place(yield.value, AddSlot(Buffer::OUTPUT));
  }
  step_bytes_ = code.slots[kStepSlot].bytes;
  // An instruction lists its slots up to the last that it uses, so those of forward passes go
  // first.
  for (int task = 0; task + 1 < std::ssize(step_.row_tasks); ++task) {
    const RowTaskId& id = step_.row_tasks[task].id;
    const Rounds& rounds = placed.partition.rounds;
    if (id.round != rounds.pipeline) continue;
    const RowTaskId backward = {rounds.OfPass(Direction::kBackward), id.stage,
                                Direction::kBackward};
    const auto reader = std::ranges::find(step_.row_tasks, backward, &RowTask::id);
    if (id.direction == Direction::kForward && reader != step_.row_tasks.end())
      SavedSlot(task, static_cast<int>(reader - step_.row_tasks.begin()));
  }
  PlaceCrossings(placed.partition, mesh, /*in_passes=*/true);
  PlaceAccumulators(placed.partition.rounds);
  PlaceCrossings(placed.partition, mesh, /*in_passes=*/false);
}

// The order of the buffers is what PlanSource::LowerFor promises.
void SharedLayout::KeepPlacedState(const Module& module, MeshId mesh) {
  if (const std::optional<int64_t> bytes = module.tables().state_buffer_bytes[mesh]) {
    code_.slots[kStateSlot].bytes = *bytes;
    code_.leading_slots.push_back(kStateSlot);
  }
  const SlotId sum_slot = code_.leading_slots.emplace_back(AddSlot(Buffer::STATE));
  constant_slot_ = AddSlot(Buffer::STATE);
  for (const HeldState& held : step_.state) {
    const proto::State& state = module.tables().state[held.entry].description;
    const proto::Location* home = LocationOn(state, mesh);
    if (home == nullptr || state.kind() == proto::State::GRADIENT_SUM) {
      Place(held.value, sum_slot);
    } else {
      code_.addresses[held.value] = {kStateSlot, home->offset()};
    }
  }
}

void SharedLayout::PlaceCrossings(const PartitionedStep& partition, MeshId mesh, bool in_passes) {
  for (const Crossing& crossing : partition.crossings) {
    if (crossing.passes.has_value() != in_passes) continue;
    const Buffer::Kind kind = crossing.passes ? Buffer::ACTIVATION : Buffer::STEP;
    for (const auto& [sent, received] : crossing.items) {
      if (crossing.source == mesh && !code_.addresses.contains(sent)) Place(sent, AddSlot(kind));
      if (crossing.target == mesh) Place(received, AddSlot(kind));
    }
  }
}

Address SharedLayout::AddressOf(int value, PlanTables& tables) {
  if (const auto known = code_.addresses.find(value); known != code_.addresses.end())
    return known->second;
  if (const auto* constant = step_.module.producer(value).As<ConstantSource>()) {
    const auto [entry, is_new] = code_.constants.try_emplace(tables.AddConstant(constant->array));
    if (is_new) {
      entry->second = {constant_slot_,
                       code_.slots[constant_slot_].Extend(constant->array.type.bytes())};
    }
    return entry->second;
  }
  PIPESHARD_CHECK(step_.module.producer(value).As<InputSource>() != nullptr);
  const Address address = Place(value, AddSlot(Buffer::INPUT));
  code_.input_of_slot[address.slot] = value;
  return address;
}

SlotId SharedLayout::SavedSlot(int maker, int last_reader) {
  const auto [entry, is_new] = saved_slots_.try_emplace({maker, last_reader});
  if (is_new) entry->second = AddSlot(Buffer::ACTIVATION);
  return entry->second;
}

SlotId SharedLayout::AddSlot(Buffer::Kind kind) {
  code_.slots.push_back({kind});
  return SlotId(static_cast<int>(code_.slots.size()) - 1);
}

Address SharedLayout::Place(int value, SlotId slot) {
  const int64_t bytes = fullest_.TypeOf(step_.module.value(value)).bytes();
  return code_.addresses[value] = {slot, code_.slots[slot].Extend(bytes)};
}

// A bucket has a slot of its own, since streams are ordered by whole buffers.
void SharedLayout::PlaceAccumulators(const Rounds& rounds) {
  for (const Bucket& bucket : buckets_) {
    const SlotId slot = AddSlot(Buffer::STEP);
    for (const Accumulator* accumulator : bucket.accumulators) {
      if (bucket.has_amax) {  // Without gaps, so that they are one vector.
        code_.addresses[accumulator->value] = {slot, code_.slots[slot].bytes};
        code_.slots[slot].bytes += SizeOf(DType::kFloat32);
        continue;
      }
      const Address address = Place(accumulator->value, slot);
      const Node& reduction = step_.module.node(accumulator->reduction);
      if (reduction.As<Resharding>()->kind == Resharding::Kind::kAllReduce) {
        code_.addresses[reduction.results[0]] = address;
      } else {
        Place(reduction.results[0], slot);
      }
    }
  }
  const SlotId others = AddSlot(Buffer::STEP);
  code_.norm_slot = AddSlot(Buffer::STEP);
  for (const Accumulator& accumulator : step_.accumulators) {
    if (code_.addresses.contains(accumulator.value)) continue;
    Place(accumulator.value, accumulator.round == rounds.norm() ? code_.norm_slot : others);
  }
}

}  // namespace pipeshard
