#include "pipeshard/compiler/lowering/mesh_code.h"

#include <algorithm>
#include <deque>

#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/compiler/lowering/merging/waits.h"
#include "pipeshard/compiler/lowering/shared_layout.h"
#include "pipeshard/compiler/lowering/task_writer.h"
#include "pipeshard/plan/backends/scratch.h"

namespace pipeshard {
namespace {

// Adds one class's variant of every task.
class ClassLowering {
 public:
  ClassLowering(const PlacedStep& placed, MeshId mesh, int position, SharedLayout& layout,
                MeshCode& code, PlanTables& tables)
      : placed_(placed),
        step_(placed.partition.meshes[mesh]),
        mesh_(mesh),
        position_(position),
        layout_(layout),
        code_(code),
        tables_(tables),
        has_cpus_(HasDevices(placed.pipeline.meshes[mesh].devices, /*cpus=*/true)),
        has_gpus_(HasDevices(placed.pipeline.meshes[mesh].devices, /*cpus=*/false)),
        uses_(step_.module.CountUses()),
        environment_{step_.module, uses_, storages_,
                     [this](int value, const TensorType& tile) {
                       return storages_.AddAt(tile, layout_.AddressOf(value, tables_));
                     },
                     !has_cpus_} {}

  void Run() && {
    code_.create_state.push_back(tables_.Add(Finish(WriteCreateState())));
    Bindings once_bindings;
    std::vector<const DraftTask*> once;
    once.reserve(step_.once.size());
    for (int round = 0; round < std::ssize(step_.once); ++round)
      once.push_back(&WriteOnce(round, once_bindings));
    const std::map<int, const DraftTask*> gathers = WriteGathers(once_bindings);
    std::map<int64_t, std::vector<DraftTask*>> for_rows;
    for (int microbatch : {0, placed_.pipeline.shape.microbatches - 1}) {
      const auto [entry, is_new] =
          for_rows.try_emplace(RowsOf(placed_.pipeline, microbatch).size());
      if (is_new) entry->second = WriteForRows(microbatch, once_bindings);
    }

    // Only now is it known which storages outlive their tasks.
    MergeKernels(drafts_, storages_,
                 {.for_gpus = !has_cpus_,
                  .has_one_microbatch = placed_.pipeline.shape.microbatches == 1,
                  .scattered = FindScatteredSums()});
    std::map<SlotId, Slot> filled = {{kStepSlot, {.bytes = layout_.step_bytes()}}};
    for (const DraftTask* task : once) PlaceLasting(*task, filled, [](int) { return kStepSlot; });
    for (size_t round = 0; round < once.size(); ++round)
      code_.once[round].push_back(tables_.Add(Finish(*once[round])));
    for (const auto& [bucket, task] : gathers) {
      PlaceLasting(*task, filled, [slot = layout_.WeightSlot(bucket)](int) { return slot; });
      code_.buckets[bucket].variants.push_back(tables_.Add(Finish(*task)));
    }
    for (const auto& [rows, tasks] : for_rows) FinishForRows(tasks, code_.for_rows[rows]);
    WriteBuckets();
  }

 private:
  DraftTask& NewTask() { return drafts_.emplace_back(DraftTask{static_cast<int>(drafts_.size())}); }
  TaskWriter WriterOf(DraftTask& task, Bindings& bindings, int microbatch = 0) {
    return {environment_, bindings, DeviceTile::Of(placed_.pipeline, mesh_, microbatch, position_),
            task};
  }

  ScatteredSums FindScatteredSums() const {
    const DeviceTile tile = DeviceTile::Of(placed_.pipeline, mesh_, /*microbatch=*/0, position_);
    ScatteredSums scattered;
    for (const Accumulator& sum : step_.accumulators) {
      if (!sum.reduction.valid()) continue;
      const int result = step_.module.node(sum.reduction).results[0];
      const Storage total = {tile.TypeOf(step_.module.value(result)).bytes(),
                             code_.addresses.at(result)};
      const Address own = code_.addresses.at(sum.value);
      if (total.bytes > 0 && total.address != own) scattered[own] = total;
    }
    return scattered;
  }

  // `slot_for` is given the last task that reads a storage.
  void PlaceLasting(const DraftTask& task, std::map<SlotId, Slot>& filled,
                    const std::function<SlotId(int)>& slot_for) {
    storages_.PlaceLasting(task, [&](const Storage& storage) {
      const SlotId slot = slot_for(storage.last_task);
      const int64_t offset = filled[slot].Extend(storage.bytes);
      code_.slots[slot].bytes = std::max(code_.slots[slot].bytes, filled[slot].bytes);
      return Address{slot, offset};
    });
  }

  int64_t ScratchOnAnyDevice(const proto::Kernel& kernel) const {
    return std::max(has_cpus_ ? ScratchBytes(kernel, /*on_gpu=*/false) : 0,
                    has_gpus_ ? ScratchBytes(kernel, /*on_gpu=*/true) : 0);
  }

  proto::Task Finish(const DraftTask& draft) {
    storages_.PlaceTemporaries(draft, code_.slots[draft.temporary_slot]);
    proto::Task task = storages_.Finish(draft);
    for (const proto::Kernel& kernel : task.kernels()) {
      code_.scratch_bytes = std::max(code_.scratch_bytes, ScratchOnAnyDevice(kernel));
    }
    return task;
  }

  // One kernel for the state that belongs to one weight, so that each is read and written once.
  void StoreState(TaskWriter& writer, int HeldState::*next, int StateEntry::*in_step,
                  std::optional<int> round = std::nullopt) {
    // The model's buffers go last, since a gradient may still read them.
    std::map<std::tuple<bool, int, Shape>, std::vector<std::pair<int, Strided>>> kernels;
    for (const HeldState& state : step_.state) {
      if (state.*next < 0 || (round && state.round != *round)) continue;
      const TensorType type = writer.TypeOf(state.value);
      const StateEntry& entry = placed_.module.tables().state[state.entry];
      const NodeId weight = placed_.module.producer(entry.*in_step).origin.forward_node;
      kernels[{entry.description.is_updated(), weight.valid() ? weight.value() : ~state.entry,
               type.shape}]
          .emplace_back(state.*next, environment_.locate(state.value, type));
    }
    for (const auto& [key, targets] : kernels) writer.Store(targets);
  }

  const DraftTask& WriteCreateState() {
    Bindings bindings;
    DraftTask& task = NewTask();
    TaskWriter writer = WriterOf(task, bindings);
    writer.Write(step_.create_state);
    StoreState(writer, &HeldState::initial, &StateEntry::initial);
    return task;
  }

  void Write(TaskWriter& writer, const TaskContents& contents) {
    writer.Write(contents);
    for (int value : contents.sent) writer.Export(value, code_.addresses.at(value));
  }

  const DraftTask& WriteOnce(int round, Bindings& bindings) {
    DraftTask& task = NewTask();
    TaskWriter writer = WriterOf(task, bindings);
    for (const Accumulator& accumulator : step_.accumulators) {
      if (accumulator.round == round) writer.Zero(accumulator.value);
    }
    Write(writer, step_.once[round]);
    StoreState(writer, &HeldState::updated, &StateEntry::updated, round);
    for (const StepFetch& fetch : step_.fetches) {
      if (fetch.round == round) writer.Export(fetch.value, code_.addresses.at(fetch.value));
    }
    return task;
  }

  // By bucket.
  std::map<int, const DraftTask*> WriteGathers(Bindings& bindings) {
    std::map<int, const DraftTask*> tasks;
    for (int index = 0; index < std::ssize(code_.buckets); ++index) {
      const Bucket& bucket = code_.buckets[index].bucket;
      if (bucket.gathers.empty()) continue;
      DraftTask& task = NewTask();
      task.temporary_slot = layout_.staging_slot();
      TaskWriter writer = WriterOf(task, bindings);
      for (const WeightGather* gather : bucket.gathers) writer.Write(gather->contents);
      tasks[index] = &task;
    }
    return tasks;
  }

  std::vector<DraftTask*> WriteForRows(int microbatch, const Bindings& once) {
    std::vector<DraftTask*> tasks;
    Bindings passes = once;
    for (const auto& [id, contents] : step_.row_tasks) {
      const bool leaves_values = id.round >= placed_.partition.rounds.pipeline &&
                                 id.direction != Direction::kWeightGradient;
      Bindings own = leaves_values ? Bindings() : passes;
      DraftTask& task = NewTask();
      task.is_for_rows = true;
      TaskWriter writer = WriterOf(task, leaves_values ? passes : own, microbatch);
      Write(writer, contents);
      tasks.push_back(&task);
    }
    return tasks;
  }

  void FinishForRows(const std::vector<DraftTask*>& drafts, std::vector<RowTaskCode>& codes) {
    codes.resize(drafts.size());
    std::map<SlotId, Slot> filled;
    for (int index = 0; index < std::ssize(drafts); ++index) {
      std::vector<int> ends;
      for (const auto& [bucket, variants] : code_.buckets) {
        if (bucket.task == index) ends.push_back(drafts[index]->kernels_after[bucket.nodes]);
      }
      PostponeWaits(*drafts[index], ends, storages_);
      PlaceLasting(*drafts[index], filled,
                   [&](int reader) { return layout_.SavedSlot(index, reader - drafts[0]->id); });
      proto::Task task = Finish(*drafts[index]);
      if (!ends.empty()) AddParts(task, std::move(ends), codes[index].parts);
      codes[index].whole.push_back(tables_.Add(std::move(task)));
    }
  }

  void AddParts(const proto::Task& task, std::vector<int> ends, std::vector<TaskVariants>& parts) {
    ends.push_back(task.kernels_size());
    parts.resize(ends.size());
    int next = 0;
    for (size_t part = 0; part < ends.size(); ++part) {
      proto::Task piece;
      while (next < ends[part]) *piece.add_kernels() = task.kernels(next++);
      parts[part].push_back(tables_.Add(std::move(piece)));
    }
  }

  void WriteAmaxReduction(const Bucket& bucket, DraftTask& task) {
    const int64_t count = std::ssize(bucket.accumulators);
    const Strided vector = storages_.AddAt({DType::kFloat32, {count, 1}},
                                           code_.addresses.at(bucket.accumulators[0]->value));
    proto::Kernel kernel;
    kernel.set_name("amax");
    proto::Collective& all_reduce = *kernel.mutable_collective();
    all_reduce.set_kind(proto::Collective::ALL_REDUCE);
    all_reduce.set_takes_max(true);
    all_reduce.mutable_tiles()->set_axes(placed_.pipeline.meshes[mesh_].setting().axes());
    all_reduce.mutable_tiles()->set_size(count);
    storages_.Append(task, {std::move(kernel), {vector}, {vector}});
  }

  void WriteSums(const Bucket& bucket, DraftTask& task) {
    Bindings bindings;
    TaskWriter writer = WriterOf(task, bindings);
    for (const Accumulator* accumulator : bucket.accumulators)
      writer.JoinBatch(step_.module.node(accumulator->reduction));
  }

  void WriteBuckets() {
    for (auto& [bucket, variants] : code_.buckets) {
      if (bucket.accumulators.empty()) continue;
      DraftTask& task = NewTask();
      bucket.has_amax() ? WriteAmaxReduction(bucket, task) : WriteSums(bucket, task);
      variants.push_back(tables_.Add(Finish(task)));
    }
  }

  const PlacedStep& placed_;
  const MeshStep& step_;
  MeshId mesh_;
  int position_;
  SharedLayout& layout_;
  MeshCode& code_;
  PlanTables& tables_;
  bool has_cpus_;
  bool has_gpus_;
  std::vector<int> uses_;
  Storages storages_;
  MeshEnvironment environment_;
  std::deque<DraftTask> drafts_;
};

}  // namespace

bool HasDevices(const VirtualMesh& mesh, bool cpus) {
  for (int position = 0; position < mesh.size(); ++position) {
    if (mesh.cluster().DeviceOf(mesh.host(position)).is_cpu() == cpus) return true;
  }
  return false;
}

MeshCode LowerMesh(const PlacedStep& step, MeshId mesh, PlanTables& tables) {
  const MeshStep& contents = step.partition.meshes[mesh];
  MeshCode code = {ClassifyDevices(contents.module, step.pipeline, mesh)};
  code.once.resize(contents.once.size());
  SharedLayout layout(step, mesh, code);
  for (int position : code.classes.examples)
    ClassLowering(step, mesh, position, layout, code, tables).Run();
  return code;
}

}  // namespace pipeshard
