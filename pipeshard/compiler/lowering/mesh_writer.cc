#include "pipeshard/compiler/lowering/mesh_writer.h"

#include <algorithm>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/verify/task_access.h"

namespace pipeshard {
namespace {

using proto::Buffer;

// Buckets of weights and gradients have a stream, amax values another, and transfers one for each
// end and direction, so that they overlap the tasks and each other.
constexpr int kComputeStream = 0;
constexpr int kBucketStream = 5;
constexpr int kAmaxStream = 6;
int TransferStream(const Crossing& crossing, bool sending) {
  return 1 + (sending ? 0 : 1) + (crossing.source < crossing.target ? 0 : 2);
}

}  // namespace

MeshWriter::MeshWriter(const PlacedStep& step, MeshId mesh, PlanTables& tables)
    : step_(step),
      mesh_(mesh),
      contents_(step.partition.meshes[mesh]),
      tables_(tables),
      code_(LowerMesh(step, mesh, tables)) {
  for (SlotId slot : code_.leading_slots) Bind(slot, std::nullopt);
  for (const RowTask& task : contents_.row_tasks) task_of_.emplace(task.id, task_of_.size());
  for (const auto& [rows, tasks] : code_.for_rows) {
    for (size_t task = 0; task < tasks.size(); ++task) {
      row_tasks_[rows].push_back(Prepare(tasks[task].whole, contents_.row_tasks[task].id));
    }
  }
}

void MeshWriter::Begin(bool runs_backward) {
  runs_backward_ = runs_backward;
  for (const auto& [rows, tasks] : row_tasks_) {
    std::map<SlotId, int>& holders = holders_[rows] = {};
    for (size_t task = 0; task < tasks.size(); ++task) {
      if (!Runs(contents_.row_tasks[task].id)) continue;
      for (const auto& [slot, writes] : tasks[task].uses) ++holders[slot];
    }
    for (const Crossing& crossing : step_.partition.crossings) {
      if (crossing.source != mesh_ || !crossing.passes || !Runs(crossing.passes->second)) continue;
      for (const Crossing::Item& item : crossing.items) ++holders[AddressOf(item.sent).slot];
    }
  }
}

std::optional<int> MeshWriter::FindTask(const RowTaskId& id) const {
  const auto task = task_of_.find(id);
  return task == task_of_.end() ? std::nullopt : std::optional(task->second);
}

MeshWriter::Runnable MeshWriter::Prepare(const TaskVariants& variants, const char* name,
                                         std::optional<int> stage) {
  Runnable runnable;
  for (int task : variants) {
    for (const auto& [slot, access] : AccessOf(tables_.plan().tasks(task))) {
      runnable.uses[slot] = runnable.uses[slot] || !access.writes.empty();
    }
  }
  if (runnable.uses.empty()) return runnable;
  proto::TaskSet set;
  set.set_name(name);
  if (stage) set.set_stage(*stage);
  for (int device_class : code_.classes.class_of) set.add_tasks(variants[device_class]);
  if (std::ranges::count(variants, variants[0]) == std::ssize(variants))
    set.mutable_tasks()->Truncate(1);
  runnable.task_set = tables_.Add(std::move(set));
  return runnable;
}

MeshWriter::Runnable MeshWriter::Prepare(const TaskVariants& variants, const RowTaskId& id) {
  if (id.round < step_.partition.rounds.pipeline) return Prepare(variants, "sum over rows");
  return Prepare(
      variants,
      std::array{"forward", "backward", "weight gradient"}[static_cast<int>(id.direction)],
      id.stage);
}

void MeshWriter::RunCreateState() {
  Run(Prepare(code_.create_state, "create state"), {kComputeStream});
}

void MeshWriter::RunOnce(int round) {
  const Rounds& rounds = step_.partition.rounds;
  const char* name = "prepare";
  if (round == rounds.collection() || round == rounds.report()) name = "report";
  if (round == rounds.exchange()) name = "collect gradients";
  if (round == rounds.accumulation()) name = "accumulate";
  if (round == rounds.norm()) name = "gradient norm";
  if (round == rounds.update()) name = "update";
  Run(Prepare(code_.once[round], name), {kComputeStream});
  if (round != rounds.pipeline) return;
  for (const BucketCode& code : code_.buckets) {
    const Bucket& bucket = code.bucket;
    const bool is_needed =
        bucket.task < 0 ? runs_backward_ : Runs(contents_.row_tasks[bucket.task].id);
    if (bucket.leaves_first() && is_needed) RunBucket(code);
  }
}

void MeshWriter::RunForMicrobatch(int task, int microbatch) {
  const int last = step_.pipeline.shape.microbatches - 1;
  const auto is_beside = [&](const BucketCode& code) {
    return code.bucket.task == task && microbatch == (code.bucket.leaves_first() ? 0 : last);
  };
  if ((microbatch == 0 || microbatch == last) && std::ranges::any_of(code_.buckets, is_beside))
    return RunInParts(task, microbatch);
  Run(row_tasks_.at(RowsOf(step_.pipeline, microbatch).size())[task], {kComputeStream, microbatch});
}

void MeshWriter::RunBucket(const BucketCode& code) {
  const Bucket& bucket = code.bucket;
  if (bucket.has_amax()) return Run(Prepare(code.variants, "reduce amax"), {kAmaxStream});
  const bool is_in_pass =
      contents_.row_tasks[bucket.task].id.round >= step_.partition.rounds.pipeline;
  const char* name = is_in_pass ? "sum gradients" : "sum over devices";
  Run(Prepare(code.variants, bucket.leaves_first() ? "gather weights" : name), {kBucketStream});
}

// A part waits only for the weights that it reads.
void MeshWriter::RunInParts(int task, int microbatch) {
  auto part = code_.for_rows.at(RowsOf(step_.pipeline, microbatch).size())[task].parts.begin();
  bool has_begun = false;
  const auto run_part = [&] {
    const Runnable runnable = Prepare(*part++, contents_.row_tasks[task].id);
    Run(runnable, {kComputeStream, microbatch, has_begun});
    has_begun |= !runnable.uses.empty();
  };
  const bool is_last = microbatch + 1 == step_.pipeline.shape.microbatches;
  for (const BucketCode& code : code_.buckets) {
    if (code.bucket.task != task) continue;
    run_part();
    if (is_last && !code.bucket.leaves_first()) RunBucket(code);
  }
  run_part();
}

void MeshWriter::Run(const Runnable& runnable, const Occasion& occasion) {
  if (runnable.uses.empty()) return;
  const auto& [stream, microbatch, continues] = occasion;
  if (Skips(microbatch)) {
    for (const auto& [slot, writes] : runnable.uses) Bind(slot, microbatch);
    return;
  }
  proto::Instruction instruction;
  instruction.set_stream(stream);
  proto::RunTask& run = *instruction.mutable_run();
  run.set_continues(continues);
  run.set_task_set(runnable.task_set);
  if (microbatch) {
    instruction.set_microbatch(*microbatch);
    run.set_first_row(RowsOf(step_.pipeline, *microbatch).begin);
  }
  run.mutable_buffers()->Resize(runnable.uses.rbegin()->first.value() + 1, -1);
  std::vector<BufferUse> buffers;
  buffers.reserve(runnable.uses.size());
  for (const auto& [slot, writes] : runnable.uses) {
    const int buffer = Bind(slot, microbatch);
    run.set_buffers(slot.value(), buffer);
    buffers.push_back({buffer, writes});
    if (code_.slots[slot].kind == Buffer::INPUT) {
      Feed(code_.input_of_slot.at(slot), buffer, IsForMicrobatch(slot) ? microbatch : std::nullopt);
    }
  }
  instructions_.Add(std::move(instruction), buffers);
}

void MeshWriter::SumNorm(int group, int64_t order) {
  const int buffer = Bind(code_.norm_slot, std::nullopt);
  proto::Instruction instruction;
  instruction.set_stream(kComputeStream);
  instruction.set_order(order);
  proto::AllReduce& all_reduce = *instruction.mutable_all_reduce();
  all_reduce.set_group(group);
  all_reduce.set_buffer(buffer);
  all_reduce.set_count(code_.slots[code_.norm_slot].bytes / SizeOf(DType::kFloat32));
  instructions_.Add(std::move(instruction), {{buffer, true}});
}

void MeshWriter::Communicate(const Transfer& transfer, std::optional<int> microbatch,
                             int64_t order) {
  const bool sending = transfer.crossing.source == mesh_;
  if (Skips(microbatch)) {
    for (const auto& [sent, received] : transfer.crossing.items)
      Bind(AddressOf(sending ? sent : received).slot, microbatch);
    return;
  }
  proto::Instruction instruction;
  instruction.set_stream(TransferStream(transfer.crossing, sending));
  if (microbatch) instruction.set_microbatch(*microbatch);
  instruction.set_order(order);
  proto::Transfer& message =
      *(sending ? instruction.mutable_send() : instruction.mutable_receive());
  message.set_group(transfer.group);
  std::vector<BufferUse> buffers;
  for (const auto& [sent, received] : transfer.crossing.items) {
    proto::Transfer::Part& part = *message.add_parts();
    part.set_route(transfer.routes[buffers.size()]);
    part.set_buffer(Bind(AddressOf(sending ? sent : received).slot, microbatch));
    buffers.push_back({part.buffer(), !sending});
  }
  instructions_.Add(std::move(instruction), buffers);
}

bool MeshWriter::Runs(const RowTaskId& id) const {
  return runs_backward_ || id.direction == Direction::kForward;
}

bool MeshWriter::Skips(std::optional<int> microbatch) const {
  return only_measures_ && microbatch > 0 && microbatch < step_.pipeline.shape.microbatches - 1;
}

bool MeshWriter::IsForMicrobatch(SlotId slot) const {
  if (code_.slots[slot].kind == Buffer::OUTPUT) return true;
  if (code_.slots[slot].kind != Buffer::INPUT) return code_.slots[slot].kind == Buffer::ACTIVATION;
  const int input =
      contents_.module.producer(code_.input_of_slot.at(slot)).As<InputSource>()->index;
  return !tables_.plan().inputs(input).is_setting();
}

int MeshWriter::Bind(SlotId slot, std::optional<int> microbatch) {
  if (!IsForMicrobatch(slot)) microbatch.reset();
  const auto [entry, is_new] = bindings_.try_emplace({slot, microbatch});
  if (!is_new) return entry->second.buffer;
  std::vector<int>& pool = free_buffers_[slot];
  if (pool.empty()) {
    pool.push_back(static_cast<int>(slot_of_buffer_.size()));
    slot_of_buffer_.push_back(slot);
    buffer_bytes_ += code_.slots[slot].bytes;
  }
  entry->second = {pool.back(),
                   microbatch ? holders_.at(RowsOf(step_.pipeline, *microbatch).size())[slot] : 0};
  pool.pop_back();
  return entry->second.buffer;
}

void MeshWriter::Feed(int value, int buffer, std::optional<int> microbatch) {
  proto::Feed& feed = feeds_[buffer];
  feed.set_input(contents_.module.producer(value).As<InputSource>()->index);
  feed.set_buffer(buffer);
  if (!microbatch) return;
  feed.set_microbatch(*microbatch);
  feed.set_tiling(TilingOf(value, *microbatch));
  feed.set_first_row(RowsOf(step_.pipeline, *microbatch).begin);
}

int MeshWriter::TilingOf(int value, int microbatch) {
  const Interval rows = RowsOf(step_.pipeline, microbatch);
  const auto [entry, is_new] = tilings_.try_emplace({value, rows.size()});
  if (!is_new) return entry->second;
  proto::Tiling tiling;
  for (int position = 0; position < std::ssize(code_.classes.class_of); ++position) {
    const Interval tile =
        DeviceTile::Of(step_.pipeline, mesh_, microbatch, position)
            .Of(contents_.module.value(value).layout, {.size = step_.pipeline.batch});
    tiling.add_begins(tile.begin - rows.begin);
    tiling.add_ends(tile.end - rows.begin);
  }
  return entry->second = tables_.Add(std::move(tiling));
}

void MeshWriter::AddYields(const StepYield& yield, proto::MeshProgram& program) {
  const AxisLayout time = contents_.module.value(yield.value).layout.axis(0);
  const bool is_once = time == AxisLayout();
  for (int microbatch = 0; microbatch < (is_once ? 1 : step_.pipeline.shape.microbatches);
       ++microbatch) {
    proto::Yield& message = *program.add_yields();
    message.set_output(yield.output);
    message.set_buffer(
        Bind(AddressOf(yield.value).slot, is_once ? std::nullopt : std::optional(microbatch)));
    if (!is_once) message.set_microbatch(microbatch);
    if (FactorOf(time) == nullptr) continue;
    message.set_tiling(TilingOf(yield.value, microbatch));
    message.set_first_row(RowsOf(step_.pipeline, microbatch).begin);
  }
}

void MeshWriter::Release(SlotId slot, int microbatch) {
  if (code_.slots[slot].kind != Buffer::ACTIVATION) return;
  const auto binding = bindings_.find({slot, microbatch});
  if (--binding->second.holders > 0) return;
  free_buffers_[slot].push_back(binding->second.buffer);
  bindings_.erase(binding);
}

void MeshWriter::EndTask(int task, int microbatch) {
  for (const auto& [slot, writes] :
       row_tasks_.at(RowsOf(step_.pipeline, microbatch).size())[task].uses)
    Release(slot, microbatch);
}

void MeshWriter::EndSend(const Crossing& crossing, int microbatch) {
  for (const Crossing::Item& item : crossing.items) Release(AddressOf(item.sent).slot, microbatch);
}

void MeshWriter::End(int last_round, proto::Program& program) {
  proto::MeshProgram& code = *program.add_meshes();
  std::exchange(instructions_, {}).MoveTo(code);
  for (auto& [buffer, feed] : std::exchange(feeds_, {})) *code.add_feeds() = std::move(feed);
  if (last_round < step_.partition.rounds.report()) return;
  for (const StepYield& yield : contents_.yields) AddYields(yield, code);
  for (const auto& [name, value, round] : contents_.fetches) {
    if (round > last_round) continue;
    proto::Fetch& fetch = *program.add_fetches();
    fetch.set_name(name);
    Locate(AddressOf(value), *fetch.mutable_location());
  }
}

void MeshWriter::Locate(Address address, proto::Location& location) {
  location.set_mesh(mesh_.value());
  location.set_buffer(Bind(address.slot, std::nullopt));
  location.set_offset(address.offset);
}

bool MeshWriter::ExceedsMemory() const {
  const int64_t limit = step_.pipeline.meshes[mesh_].setting().device.memory_bytes;
  return limit > 0 && buffer_bytes_ + code_.scratch_bytes > limit;
}

void MeshWriter::Finish(proto::Mesh& mesh) {
  for (const HeldState& state : contents_.state) {
    proto::Location& location = *tables_.plan().mutable_state(state.entry)->add_locations();
    Locate(AddressOf(state.value), location);
    const Layout& layout = contents_.module.value(state.value).layout;
    for (const DimFactor& factor : layout.SplitFactors()) {
      proto::Location::Factor& message = *location.add_factors();
      message.set_dim(factor.dim);
      message.set_inner(factor.inner);
      *message.mutable_tiles() = MeshTilesOf(layout, factor).value();
    }
  }
  for (const auto& [entry, address] : code_.constants) {
    Locate(address, *tables_.plan().mutable_state(entry)->add_locations());
  }
  Slot arena;
  for (SlotId slot : slot_of_buffer_) {
    Buffer& buffer = *mesh.add_buffers();
    buffer.set_kind(code_.slots[slot].kind);
    buffer.set_bytes(code_.slots[slot].bytes);
    buffer.set_offset(arena.Extend(buffer.bytes()));
  }
  const MeshChoice& choice = step_.pipeline.meshes[mesh_];
  for (int device : choice.devices.devices()) mesh.add_devices(device);
  mesh.set_scratch_bytes(code_.scratch_bytes);
  for (const int size : choice.setting().shape()) mesh.add_shape(size);
  while (mesh.shape_size() < 2) mesh.add_shape(1);  // People read it as rows and columns.
  mesh.set_memory_bytes(choice.setting().device.memory_bytes);
}

}  // namespace pipeshard
