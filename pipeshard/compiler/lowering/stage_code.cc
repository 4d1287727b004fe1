#include "pipeshard/compiler/lowering/stage_code.h"

#include <algorithm>
#include <deque>

#include "pipeshard/compiler/lowering/task_writer.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/scratch.h"

namespace pipeshard {
namespace {

using proto::Buffer;

// A part for each slot, after which the task writes that slot no more. The last takes the rest.
std::vector<proto::Task> CutAfterLastWrites(const proto::Task& task,
                                            const std::vector<int>& slots) {
  std::map<int, int> ends;
  for (int i = 0; i < task.kernels_size(); ++i) {
    for (const proto::View& view : task.kernels(i).outputs()) ends[view.slot()] = i + 1;
  }
  std::vector<proto::Task> parts(slots.size());
  int next = 0;
  for (size_t part = 0; part < parts.size(); ++part) {
    const int end = part + 1 == parts.size() ? task.kernels_size() : ends[slots[part]];
    while (next < end) *parts[part].add_kernels() = task.kernels(next++);
  }
  return parts;
}

class StageLowering {
 public:
  StageLowering(const PlacedStep& step, int stage, PlanTables& tables)
      : step_(step),
        module_(step.module),
        stage_(stage),
        contents_(step.placement.stages[stage]),
        tables_(tables),
        uses_(module_.CountUses()),
        environment_{module_, uses_, storages_,
                     [this](int value, const TensorType& tile) { return Locate(value, tile); }} {
    code_.slots = {{Buffer::STATE}, {Buffer::STEP}, {Buffer::TEMPORARY}, {Buffer::ACTIVATION}};
  }

  StageCode Run() && {
    for (int index : contents_.state) {
      StateAddress(index, module_.value(module_.tables().state[index].value).type);
    }
    LayOutSums();
    const DraftTask& create_state = WriteCreateState();
    Bindings replicated;
    std::vector<const DraftTask*> once;
    once.reserve(contents_.once.size());
    for (int round = 0; round < std::ssize(contents_.once); ++round) {
      once.push_back(&WriteOnce(round, replicated));
    }
    std::map<int64_t, std::vector<const DraftTask*>> per_microbatch;
    for (const auto& [rows, tile] : DistinctTiles()) {
      per_microbatch[rows] = WriteForRows(tile, rows, replicated);
    }

    const std::vector<int> bucket_slots = WriteBuckets();

    // Only now is it known which storages outlive their tasks.
    code_.create_state = Finish(create_state);
    for (const DraftTask* task : once) {
      storages_.PlaceLasting(*task, kStepSlot, code_.slots[kStepSlot]);
      code_.once.push_back(Finish(*task));
    }
    for (const auto& [rows, tasks] : per_microbatch) {
      Slot saved;
      for (const DraftTask* task : tasks) {
        storages_.PlaceLasting(*task, kSavedSlot, saved);
        code_.per_microbatch[rows].push_back(Finish(*task));
      }
      for (proto::Task& part : CutAfterLastWrites(storages_.Finish(*tasks.back()), bucket_slots)) {
        code_.per_microbatch[rows].push_back(tables_.Add(std::move(part)));
      }
      code_.slots[kSavedSlot].bytes = std::max(code_.slots[kSavedSlot].bytes, saved.bytes);
    }
    return std::move(code_);
  }

 private:
  DraftTask& NewTask() { return drafts_.emplace_back(DraftTask{static_cast<int>(drafts_.size())}); }

  int Finish(const DraftTask& draft) {
    storages_.PlaceTemporaries(draft, code_.slots[kTemporarySlot]);
    proto::Task task = storages_.Finish(draft);
    for (const proto::Kernel& kernel : task.kernels()) {
      code_.scratch_bytes = std::max(code_.scratch_bytes, CpuScratchBytes(kernel));
    }
    return tables_.Add(std::move(task));
  }

  // The start of the slot that `slots` has for `key`, which is made or grown as needed.
  Address OwnSlot(std::map<int, int>& slots, int key, Buffer::Kind kind, int64_t bytes) {
    const auto [entry, is_new] = slots.emplace(key, code_.slots.size());
    if (is_new) code_.slots.push_back({kind});
    code_.slots[entry->second].bytes = std::max(code_.slots[entry->second].bytes, bytes);
    return {entry->second, 0};
  }

  Address CrossingAddress(int value, const TensorType& tile) {
    return OwnSlot(code_.slot_of_crossing, value, Buffer::ACTIVATION, tile.bytes());
  }

  Address StateAddress(int index, const TensorType& type) {
    const auto [entry, is_new] = code_.state_offsets.emplace(index, 0);
    if (is_new) entry->second = code_.slots[kStateSlot].Extend(type.bytes());
    return {kStateSlot, entry->second};
  }

  Strided Locate(int value, const TensorType& tile) {
    const Node& node = module_.producer(value);
    Address address;
    if (const auto* input = node.As<InputSource>()) {
      address = OwnSlot(code_.slot_of_input, input->index, Buffer::INPUT, tile.bytes());
    } else if (const auto* state = node.As<StateSource>()) {
      address = StateAddress(state->index, tile);
    } else if (const auto* constant = node.As<ConstantSource>()) {
      address = StateAddress(tables_.AddConstant(constant->array), tile);
    } else if (node.As<Accumulation>() != nullptr) {
      address = sum_addresses_.at(value);
    } else {
      address = CrossingAddress(value, tile);
    }
    return storages_.AddAt(tile, address);
  }

  void LayOutSums() {
    for (int group = 0; group < std::ssize(step_.placement.sums); ++group) {
      const SumGroup& sums = step_.placement.sums[group];
      if (!std::ranges::binary_search(sums.stages, stage_)) continue;
      const int slot = OwnSlot(code_.slot_of_sums, group, Buffer::STEP, 0).slot;
      for (int value : sums.values) {
        sum_addresses_[value] = {slot, code_.slots[slot].Extend(module_.value(value).type.bytes())};
      }
    }
  }

  // One kernel for the state that belongs to one weight, so that each is read and written once.
  void StoreState(TaskWriter& writer, int StateEntry::*which) {
    std::map<std::pair<int, Shape>, std::vector<std::pair<int, Strided>>> kernels;
    for (int index : contents_.state) {
      const StateEntry& state = module_.tables().state[index];
      if (state.*which < 0) continue;
      const TensorType& type = module_.value(state.value).type;
      const int weight = module_.producer(state.*which).origin.forward_node;
      kernels[{weight < 0 ? ~index : weight, type.shape}].emplace_back(state.*which,
                                                                       Locate(state.value, type));
    }
    for (const auto& [key, targets] : kernels) writer.Store(targets);
  }

  const DraftTask& WriteCreateState() {
    Bindings bindings;
    DraftTask& task = NewTask();
    TaskWriter writer(environment_, bindings, {}, task);
    writer.Write(contents_.create_state);
    StoreState(writer, &StateEntry::initial);
    return task;
  }

  const DraftTask& WriteOnce(int round, Bindings& bindings) {
    DraftTask& task = NewTask();
    TaskWriter writer(environment_, bindings, {}, task);
    std::vector<Strided> sums;
    for (const auto& [group, slot] : code_.slot_of_sums) {
      if (step_.placement.sums[group].round != round) continue;
      const int64_t count = code_.slots[slot].bytes / SizeOf(DType::kFloat32);
      writer.Zero(sums.emplace_back(storages_.AddAt({DType::kFloat32, {count}}, {slot, 0})));
    }
    writer.Write(contents_.once[round]);
    // Each device has all of the mesh's terms of the norm, which must count once.
    const int copies = step_.pipeline.meshes[stage_].size();
    if (round == step_.placement.norm_round() && copies > 1) {
      for (const Strided& sum : sums) writer.Scale(sum, 1.0 / copies);
    }
    if (round < step_.placement.update_round()) return task;
    StoreState(writer, &StateEntry::updated);
    if (stage_ + 1 < std::ssize(step_.placement.stages)) return task;
    for (const OutputEntry& output : module_.tables().outputs) {
      const int64_t offset = code_.slots[kStepSlot].Extend(writer.TypeOf(output.value).bytes());
      code_.output_offsets[output.name] = offset;
      writer.Export(output.value, {kStepSlot, offset});
    }
    return task;
  }

  // Returns their slots.
  std::vector<int> WriteBuckets() {
    std::vector<int> slots;
    for (const auto& [group, slot] : code_.slot_of_sums) {
      const SumGroup& sums = step_.placement.sums[group];
      if (!sums.is_bucket || step_.pipeline.meshes[stage_].size() == 1) continue;
      Bindings bindings;
      DraftTask& task = NewTask();
      TaskWriter(environment_, bindings, {}, task).AllReduce(sums.values);
      code_.buckets.push_back(Finish(task));
      slots.push_back(slot);
    }
    return slots;
  }

  // Even splits have at most two sizes, so the first and last of each axis cover them all.
  std::map<int64_t, BatchTile> DistinctTiles() const {
    std::map<int64_t, BatchTile> tiles;
    for (int microbatch : {0, step_.pipeline.microbatches - 1}) {
      for (int position : {0, step_.pipeline.meshes[stage_].size() - 1}) {
        const BatchTile tile = step_.TileOf(stage_, microbatch, position);
        tiles.emplace(tile.Rows(step_.pipeline.batch).size(), tile);
      }
    }
    return tiles;
  }

  std::vector<const DraftTask*> WriteForRows(const BatchTile& tile, int64_t rows,
                                             const Bindings& replicated) {
    std::vector<const DraftTask*> tasks;
    Bindings bindings;
    for (int index = 0; index < std::ssize(contents_.per_microbatch); ++index) {
      DraftTask& task = NewTask();
      tasks.push_back(&task);
      if (rows == 0) continue;
      if (index != step_.placement.TaskOf(Direction::kBackward)) bindings = replicated;
      TaskWriter writer(environment_, bindings, tile, task);
      writer.Write(contents_.per_microbatch[index]);
      ExportCrossings(writer, index);
    }
    return tasks;
  }

  void ExportCrossings(TaskWriter& writer, int task) {
    std::set<int> leaving;
    for (const Crossing& crossing : step_.placement.crossings) {
      if (crossing.source == stage_ && step_.placement.TaskOf(crossing.direction) == task) {
        leaving.insert(crossing.values.begin(), crossing.values.end());
      }
    }
    for (int value : leaving) writer.Export(value, CrossingAddress(value, writer.TypeOf(value)));
    for (const Crossing& crossing : step_.placement.crossings) {
      if (crossing.target != stage_) continue;
      for (int value : crossing.values) CrossingAddress(value, writer.TypeOf(value));
    }
  }

  const PlacedStep& step_;
  const Module& module_;
  int stage_;
  const StageContents& contents_;
  PlanTables& tables_;
  std::vector<int> uses_;
  Storages storages_;
  StageEnvironment environment_;
  std::deque<DraftTask> drafts_;
  std::map<int, Address> sum_addresses_;
  StageCode code_;
};

}  // namespace

StageCode LowerStage(const PlacedStep& step, int stage, PlanTables& tables) {
  return StageLowering(step, stage, tables).Run();
}

}  // namespace pipeshard
