#include "pipeshard/compiler/lowering/mesh_writer.h"

#include <algorithm>

#include "pipeshard/compiler/lowering/routes.h"

namespace pipeshard {
namespace {

using proto::Buffer;

// Buckets of gradients have a stream, and transfers have one for each end and direction, so that
// they overlap the tasks and each other.
constexpr int kComputeStream = 0;
constexpr int kBucketStream = 5;
int TransferStream(const Crossing& crossing, bool sending) {
  return 1 + (sending ? 0 : 1) + (crossing.source < crossing.target ? 0 : 2);
}

proto::TaskSet SingleTask(const char* name, int task) {
  proto::TaskSet set;
  set.set_name(name);
  set.add_tasks(task);
  return set;
}

}  // namespace

MeshWriter::MeshWriter(const PlacedStep& step, int stage, PlanTables& tables)
    : step_(step),
      stage_(stage),
      tables_(tables),
      code_(LowerStage(step, stage, tables)),
      holders_(code_.slots.size()) {
  const size_t whole_tasks = step.placement.stages[stage].per_microbatch.size();
  for (size_t task = 0; task < whole_tasks + code_.buckets.size(); ++task) {
    std::vector<int> variants;
    for (const auto& [rows, tasks] : code_.per_microbatch) variants.push_back(tasks[task]);
    task_uses_.push_back(UsesOf(variants));
    if (task >= whole_tasks) continue;
    for (const auto& [slot, writes] : task_uses_.back()) ++holders_[slot];
  }
  for (const Crossing& crossing : step.placement.crossings) {
    if (crossing.source != stage) continue;
    for (int value : crossing.values) ++holders_[code_.slot_of_crossing.at(value)];
  }
}

MeshWriter::SlotUses MeshWriter::UsesOf(const std::vector<int>& tasks) const {
  SlotUses uses;
  for (int task : tasks) {
    for (const auto& [slot, access] : AccessOf(tables_.plan().tasks(task))) {
      uses[slot] = uses[slot] || !access.writes.empty();
    }
  }
  return uses;
}

Interval MeshWriter::RowsOf(int microbatch) const {
  return BatchTile{{step_.pipeline.microbatches, 1}, {microbatch, 0}}.Rows(step_.pipeline.batch);
}

std::vector<Interval> MeshWriter::TilesOf(int microbatch) const {
  return SplitEvenly(RowsOf(microbatch).size(), step_.pipeline.meshes[stage_].size());
}

void MeshWriter::RunCreateState() {
  Run(SingleTask("create state", code_.create_state), UsesOf({code_.create_state}),
      {kComputeStream});
}

void MeshWriter::RunOnce(int round) {
  const char* name = "prepare";
  if (round == step_.placement.norm_round()) name = "gradient norm";
  if (round == step_.placement.update_round()) name = "update";
  Run(SingleTask(name, code_.once[round]), UsesOf({code_.once[round]}), {kComputeStream});
}

void MeshWriter::RunForMicrobatch(int task, int microbatch) {
  const int backward = step_.placement.TaskOf(Direction::kBackward);
  if (task != backward || microbatch + 1 < step_.pipeline.microbatches || code_.buckets.empty()) {
    return RunVariants(task, microbatch);
  }
  for (int bucket = 0; bucket < std::ssize(code_.buckets); ++bucket) {
    RunVariants(backward + 1 + bucket, microbatch);
    Run(SingleTask("sum gradients", code_.buckets[bucket]), UsesOf({code_.buckets[bucket]}),
        {.stream = kBucketStream});
  }
}

void MeshWriter::RunVariants(int task, int microbatch) {
  const int backward = step_.placement.TaskOf(Direction::kBackward);
  proto::TaskSet set;
  set.set_name("sum over rows");
  if (task == step_.placement.TaskOf(Direction::kForward)) set.set_name("forward");
  if (task >= backward) set.set_name("backward");
  for (const Interval& tile : TilesOf(microbatch)) {
    set.add_tasks(code_.per_microbatch.at(tile.size())[task]);
    set.add_tile_offsets(tile.begin);
  }
  if (set.tasks(0) == *set.tasks().rbegin()) set.mutable_tasks()->Truncate(1);
  Run(std::move(set), task_uses_[task], {kComputeStream, microbatch, task > backward + 1});
}

void MeshWriter::Run(proto::TaskSet set, const SlotUses& uses, const Occasion& occasion) {
  if (uses.empty()) return;
  const auto& [stream, microbatch, continues] = occasion;
  proto::Instruction instruction;
  instruction.set_stream(stream);
  proto::RunTask& run = *instruction.mutable_run();
  run.set_continues(continues);
  run.set_task_set(tables_.Add(std::move(set)));
  if (microbatch) {
    instruction.set_microbatch(*microbatch);
    run.set_first_row(RowsOf(*microbatch).begin);
  }
  run.mutable_buffers()->Resize(uses.rbegin()->first + 1, -1);
  std::vector<BufferUse> buffers;
  for (const auto& [slot, writes] : uses) {
    run.set_buffers(slot, Bind(slot, microbatch));
    buffers.push_back({run.buffers(slot), writes});
  }
  for (const auto& [input, slot] : code_.slot_of_input) {
    if (uses.contains(slot)) Feed(input, slot, microbatch);
  }
  instructions_.Add(std::move(instruction), buffers);
}

void MeshWriter::AllReduce(int sum_group, int64_t order) {
  const SumGroup& sums = step_.placement.sums[sum_group];
  const bool is_alone = sums.stages.size() == 1 && step_.pipeline.meshes[stage_].size() == 1;
  if (sums.is_bucket || is_alone) return;
  const int slot = code_.slot_of_sums.at(sum_group);
  const int buffer = Bind(slot, std::nullopt);
  proto::Instruction instruction;
  instruction.set_stream(kComputeStream);
  instruction.set_order(order);
  proto::AllReduce& all_reduce = *instruction.mutable_all_reduce();
  all_reduce.set_group(tables_.AddSumGroup(sums.stages));
  all_reduce.set_buffer(buffer);
  all_reduce.set_count(code_.slots[slot].bytes / SizeOf(DType::kFloat32));

  instructions_.Add(std::move(instruction), {{buffer, true}});
}

void MeshWriter::Transfer(const Crossing& crossing, int microbatch, int64_t order) {
  const bool sending = crossing.source == stage_;
  proto::Instruction instruction;
  instruction.set_stream(TransferStream(crossing, sending));
  instruction.set_microbatch(microbatch);
  instruction.set_order(order);
  proto::Transfer& transfer =
      *(sending ? instruction.mutable_send() : instruction.mutable_receive());
  transfer.set_group(tables_.AddTransferGroup(crossing.source, crossing.target));
  std::vector<BufferUse> buffers;
  for (int value : crossing.values) {
    proto::Transfer::Part& part = *transfer.add_parts();
    part.set_route(tables_.Add(RouteBetween(step_.module.value(value), RowsOf(microbatch).size(),
                                            step_.pipeline.meshes[crossing.source].size(),
                                            step_.pipeline.meshes[crossing.target].size())));
    part.set_buffer(Bind(code_.slot_of_crossing.at(value), microbatch));
    buffers.push_back({part.buffer(), !sending});
  }
  instructions_.Add(std::move(instruction), buffers);
}

int MeshWriter::Bind(int slot, std::optional<int> microbatch) {
  const auto is_for_rows = [&](const auto& entry) {
    return entry.second == slot && !tables_.plan().inputs(entry.first).is_setting();
  };
  if (code_.slots[slot].kind != Buffer::ACTIVATION &&
      std::ranges::none_of(code_.slot_of_input, is_for_rows)) {
    microbatch.reset();
  }
  const auto [entry, is_new] = bindings_.try_emplace({slot, microbatch});
  if (!is_new) return entry->second.buffer;
  std::vector<int>& pool = free_buffers_[slot];
  if (pool.empty()) {
    pool.push_back(static_cast<int>(slot_of_buffer_.size()));
    slot_of_buffer_.push_back(slot);
  }
  entry->second = {pool.back(), holders_[slot]};
  pool.pop_back();
  return entry->second.buffer;
}

void MeshWriter::Feed(int input, int slot, std::optional<int> microbatch) {
  const int buffer = Bind(slot, microbatch);
  proto::Feed& feed = feeds_[buffer];
  feed.set_input(input);
  feed.set_buffer(buffer);
  if (!microbatch || tables_.plan().inputs(input).is_setting()) return;
  proto::Tiling tiling;
  tiling.add_boundaries(0);
  for (const Interval& tile : TilesOf(*microbatch)) tiling.add_boundaries(tile.end);
  feed.set_microbatch(*microbatch);
  feed.set_tiling(tables_.Add(std::move(tiling)));
  feed.set_first_row(RowsOf(*microbatch).begin);
}

void MeshWriter::Release(int slot, int microbatch) {
  if (code_.slots[slot].kind != Buffer::ACTIVATION) return;
  Binding& binding = bindings_.at({slot, microbatch});
  if (--binding.holders == 0) free_buffers_[slot].push_back(binding.buffer);
}

void MeshWriter::EndTask(int task, int microbatch) {
  for (const auto& [slot, writes] : task_uses_[task]) Release(slot, microbatch);
}

void MeshWriter::EndSend(const Crossing& crossing, int microbatch) {
  for (int value : crossing.values) Release(code_.slot_of_crossing.at(value), microbatch);
}

proto::MeshProgram MeshWriter::TakeProgram() {
  proto::MeshProgram program;
  std::exchange(instructions_, {}).CopyTo(program);
  for (auto& [buffer, feed] : std::exchange(feeds_, {})) *program.add_feeds() = std::move(feed);
  return program;
}

void MeshWriter::Finish(proto::Mesh& mesh, proto::Program& train) {
  const auto locate = [&](int slot, int64_t offset, proto::Location& location) {
    location.set_mesh(stage_);
    location.set_buffer(Bind(slot, std::nullopt));
    location.set_offset(offset);
  };
  for (const auto& [state, offset] : code_.state_offsets) {
    locate(kStateSlot, offset, *tables_.plan().mutable_state(state)->add_locations());
  }
  for (const auto& [name, offset] : code_.output_offsets) {
    proto::Fetch& fetch = *train.add_fetches();
    fetch.set_name(name);
    locate(kStepSlot, offset, *fetch.mutable_location());
  }
  Slot arena;
  for (int slot : slot_of_buffer_) {
    Buffer& buffer = *mesh.add_buffers();
    buffer.set_kind(code_.slots[slot].kind);
    buffer.set_bytes(code_.slots[slot].bytes);
    buffer.set_offset(arena.Extend(buffer.bytes()));
  }
  mesh.set_scratch_bytes(code_.scratch_bytes);
  for (int device : step_.pipeline.meshes[stage_].devices()) mesh.add_devices(device);
}

}  // namespace pipeshard
