#include "pipeshard/compiler/lowering/shared_layout.h"

#include <algorithm>

#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

using proto::Buffer;

namespace {

bool IsMatrix(const ValueInfo& value) { return value.type.shape.size() > 1; }

// Weights, each of the optimizer's moments, and gradients all lie in one order, so that one kernel
// can update neighbours. Vectors lie apart, since they often have other settings than matrices.
std::vector<int> StateInOrder(const Module& module, const MeshStep& step) {
  std::map<NodeId, int> counts;  // By weight.
  std::vector<std::tuple<int, bool, int, int>> keys;
  for (const HeldState& state : step.state) {
    const StateEntry& entry = module.tables().state[state.entry];
    const NodeId weight =
        entry.updated < 0 ? NodeId() : module.producer(entry.updated).origin.forward_node;
    keys.emplace_back(weight.valid() ? counts[weight]++ : -1,
                      IsMatrix(step.module.value(state.value)), keys.size(), state.value);
  }
  std::ranges::sort(keys);
  std::vector<int> values(keys.size());
  std::ranges::transform(keys, values.begin(), [](const auto& key) { return std::get<3>(key); });
  return values;
}

std::vector<const Accumulator*> InOrder(std::vector<const Accumulator*> sums,
                                        const Module& module) {
  std::ranges::stable_sort(sums, {}, [&](const Accumulator* sum) {
    return std::pair(IsMatrix(module.value(sum->value)), sum->first_use);
  });
  return sums;
}

}  // namespace

SharedLayout::SharedLayout(const PlacedStep& placed, MeshId mesh, MeshCode& code)
    : step_(placed.partition.meshes[mesh]),
      code_(code),
      fullest_(DeviceTile::Of(placed.pipeline, mesh, 0, 0)) {
  code.slots = {{Buffer::STATE}, {Buffer::STEP}, {Buffer::TEMPORARY}};
  AddBuckets(placed, mesh);
  if (placed.module.tables().has_placed_state()) {
    KeepPlacedState(placed.module, mesh);
  } else {
    for (const int value : StateInOrder(placed.module, step_)) Place(value, kStateSlot);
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

void SharedLayout::AddBuckets(const PlacedStep& placed, MeshId mesh) {
  for (Bucket& bucket : FillBuckets(step_, placed.orders[mesh], fullest_,
                                    placed.pipeline.meshes[mesh].devices.size())) {
    if (bucket.kind == Bucket::Kind::kWeights)
      weight_slots_[static_cast<int>(code_.buckets.size())] = AddSlot(Buffer::STEP);
    code_.buckets.push_back({std::move(bucket)});
  }
  if (!weight_slots_.empty()) staging_slot_ = AddSlot(Buffer::TEMPORARY);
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

void SharedLayout::PlaceSums(const Bucket& bucket, SlotId slot) {
  const std::vector<const Accumulator*> sums = InOrder(bucket.accumulators, step_.module);
  for (const Accumulator* sum : sums) Place(sum->value, slot);
  for (const Accumulator* sum : sums) {
    const Node& reduction = step_.module.node(sum->reduction);
    if (reduction.As<Resharding>()->kind == Resharding::Kind::kAllReduce) {
      code_.addresses[reduction.results[0]] = code_.addresses.at(sum->value);
    } else {
      Place(reduction.results[0], slot);
    }
  }
}

// Without gaps, so that they are one vector.
void SharedLayout::PlaceAmax(const Bucket& bucket, SlotId slot) {
  for (const Accumulator* amax : bucket.accumulators) {
    code_.addresses[amax->value] = {slot, code_.slots[slot].bytes};
    code_.slots[slot].bytes += SizeOf(DType::kFloat32);
  }
}

// A bucket has a slot of its own, since streams are ordered by whole buffers.
void SharedLayout::PlaceAccumulators(const Rounds& rounds) {
  for (const auto& [bucket, variants] : code_.buckets) {
    if (bucket.accumulators.empty()) continue;
    const SlotId slot = AddSlot(Buffer::STEP);
    bucket.has_amax() ? PlaceAmax(bucket, slot) : PlaceSums(bucket, slot);
  }
  const SlotId others = AddSlot(Buffer::STEP);
  code_.norm_slot = AddSlot(Buffer::STEP);
  std::vector<const Accumulator*> left;
  for (const Accumulator& accumulator : step_.accumulators) {
    if (!code_.addresses.contains(accumulator.value)) left.push_back(&accumulator);
  }
  for (const Accumulator* sum : InOrder(std::move(left), step_.module))
    Place(sum->value, sum->round == rounds.norm() ? code_.norm_slot : others);
}

}  // namespace pipeshard
