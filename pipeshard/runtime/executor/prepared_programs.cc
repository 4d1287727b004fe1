#include "pipeshard/runtime/executor/prepared_programs.h"

#include <algorithm>
#include <map>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/memory_regions.h"
#include "pipeshard/plan/query/overlap.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/runtime/executor/instruction_name.h"
#include "pipeshard/runtime/executor/plan_communication.h"

namespace pipeshard {
namespace {

// The collectives that run beside a task, by the kernel that waits for them.
using Waits = std::multimap<int, int>;

Waits WaitsOf(const proto::Task& task) {
  Waits waits;
  for (int i = 0; i < task.kernels_size(); ++i) {
    if (task.kernels(i).collective().runs_beside()) waits.emplace(OverlapEnd(task, i), i);
  }
  return waits;
}

// A plan's own events count from 0. These mark where a stream has come to such a collective, and
// where the one at some place of its task has ended.
int ForkEvent(int stream) { return -1 - stream; }
int JoinEvent(int kernel) { return -1 - kMaxStreams - kernel; }

// Each is either kernels that compute, or one batch of collectives.
std::vector<KernelRun> RunsOf(const proto::Task& task, const Waits& waits, bool each_kernel) {
  std::vector<KernelRun> runs;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const proto::Kernel& kernel = task.kernels(i);
    const bool joins =
        kernel.has_collective()
            ? kernel.collective().joins_previous()
            : !each_kernel && i > 0 && !task.kernels(i - 1).has_collective() && !waits.contains(i);
    if (!joins) runs.emplace_back(task.kernels().data() + i, 0);
    runs.back() = {runs.back().data(), runs.back().size() + 1};
  }
  return runs;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PreparedPrograms>> PreparedPrograms::Create(
    const proto::Plan& plan, std::vector<int> group_ids, JobDevice& device, Tracing tracing) {
  ASSIGN_OR_RETURN(std::vector<std::byte*> addresses, device.AddressesFor(plan));
  std::unique_ptr<PreparedPrograms> prepared(
      new PreparedPrograms(plan, std::move(group_ids), device, tracing, std::move(addresses)));
  const bool is_first = &plan == &device.first_plan();
  for (const proto::Program& program : plan.programs()) {
    Code& code = prepared->programs_.emplace_back();
    if (!is_first && program.name() == kCreateStateProgram) continue;
    const proto::MeshProgram& own = MeshOf(program, device.place().mesh);
    for (int next = 0; next < own.instructions_size(); ++next) {
      code.push_back(prepared->Prepare(own, next));
    }
    if (is_first && &program == &ProgramOfSteps(plan)) prepared->AddTimings(code, tracing.entries);
  }
  prepared->FindConstants();
  prepared->AddStreams();
  RETURN_IF_ERROR(device.device().FinishLoading());
  return prepared;
}

void PreparedPrograms::FindConstants() {
  const MemoryRegions regions =
      RegionsOf(MeshOf(plan_, place_.mesh), MeshOf(own_.first_plan(), place_.mesh));
  for (const proto::State& state : plan_.state()) {
    for (const proto::Location& at : state.locations()) {
      if (MeshId(at.mesh()) == place_.mesh && state.has_literal() && at.factors().empty() &&
          regions.buffers[at.buffer()].is_in_workspace) {
        constants_.emplace_back(&state.literal(), Address(at.buffer(), at.offset()));
      }
    }
  }
}

absl::Status PreparedPrograms::WriteConstants() {
  for (const auto& [bytes, address] : constants_) {
    RETURN_IF_ERROR(own_.device().CopyIn(AsBytes(*bytes), address));
  }
  return absl::OkStatus();
}

absl::Status PreparedPrograms::Run(int program, bool is_timed) {
  if (is_timed) {
    for (Timing& timing : untraced_timings_) timing.begin = timing.end = 0;
  }
  for (const Instruction& instruction : programs_[program]) {
    for (const Entry& entry : instruction.entries) {
      Stream* const stream = streams_[entry.stream];
      if (entry.operation != nullptr) {
        stream->Enqueue(*entry.operation, instruction.name);
      } else if (entry.records) {
        stream->Record(*entry.event);
      } else {
        stream->Wait(*entry.event);
      }
      if (entry.is_traced || (is_timed && entry.computes)) stream->TimeLast(*entry.timing);
    }
  }
  return own_.device().Synchronize();
}

double PreparedPrograms::ComputeSeconds() const {
  int64_t nanoseconds = 0;
  for (const Timing* timing : compute_timings_) nanoseconds += timing->end - timing->begin;
  return static_cast<double>(nanoseconds) * 1e-9;
}

void PreparedPrograms::AddStreams() {
  for (int stream = 0; stream < kMaxStreams; ++stream) {
    int64_t capacity = 0;
    for (const Code& code : programs_) {
      int64_t entries = 0;
      for (const Instruction& instruction : code) {
        entries += std::ranges::count(instruction.entries, stream, &Entry::stream);
      }
      capacity = std::max(capacity, entries);
    }
    if (capacity > 0) streams_[stream] = &own_.StreamOf(stream, static_cast<int>(capacity));
  }
}

void PreparedPrograms::AddTimings(Code& code, int64_t most) {
  int64_t entries = 0;
  for (const Instruction& instruction : code) {
    entries += std::ranges::count_if(instruction.entries, &Entry::is_seen);
  }
  trace_ = DeviceTrace(std::min(entries, most));
  for (int index = 0; index < std::ssize(code); ++index) {
    for (Entry& entry : code[index].entries) {
      if (!entry.is_seen) continue;
      entry.timing = trace_.Add(index, entry.first_kernel);
      entry.is_traced = entry.timing != nullptr;
      if (!entry.computes) continue;
      if (!entry.is_traced) entry.timing = &untraced_timings_.emplace_back();
      compute_timings_.push_back(entry.timing);
    }
  }
}

PreparedPrograms::Instruction PreparedPrograms::Prepare(const proto::MeshProgram& program,
                                                        int index) {
  const proto::Instruction& instruction = program.instructions(index);
  const int stream = instruction.stream();
  Instruction prepared;
  if (instruction.has_record() || instruction.has_wait()) {
    const bool records = instruction.has_record();
    prepared.entries.push_back(
        Signal(stream, records ? instruction.record() : instruction.wait(), records));
    prepared.entries.back().is_seen = !records;
    return prepared;
  }
  prepared.name = NameInstruction(plan_, place_.mesh, program, index);
  if (instruction.has_run()) {
    prepared.entries = PrepareRun(instruction.run(), stream);
  } else if (instruction.has_send()) {
    prepared.entries.push_back({stream, PrepareTransfer(instruction.send(), /*sending=*/true)});
  } else if (instruction.has_receive()) {
    prepared.entries.push_back({stream, PrepareTransfer(instruction.receive(), /*sending=*/false)});
  } else {
    prepared.entries.push_back({stream, PrepareAllReduce(instruction.all_reduce())});
  }
  return prepared;
}

std::vector<PreparedPrograms::Entry> PreparedPrograms::PrepareRun(const proto::RunTask& run,
                                                                  int stream) {
  const proto::Task& task = plan_.tasks(TaskAt(plan_.task_sets(run.task_set()), place_.position));
  const TaskArguments arguments = ArgumentsOf(run);
  const Waits waits = WaitsOf(task);
  std::vector<Entry> entries;
  int next = 0;
  for (const KernelRun kernels : RunsOf(task, waits, tracing_.each_kernel)) {
    const int own = StreamOf(*kernels[0], stream);
    const bool is_beside = kernels[0]->collective().runs_beside();
    if (is_beside) {
      entries.push_back(Signal(stream, ForkEvent(stream), /*records=*/true));
      entries.push_back(Signal(own, ForkEvent(stream), /*records=*/false));
    }
    entries.push_back(PrepareKernels(task, kernels, arguments, own));
    if (is_beside) entries.push_back(Signal(own, JoinEvent(next), /*records=*/true));
    next += static_cast<int>(kernels.size());
    for (auto [wait, end] = waits.equal_range(next); wait != end; ++wait)
      entries.push_back(Signal(stream, JoinEvent(wait->second), /*records=*/false));
  }
  return entries;
}

PreparedPrograms::Entry PreparedPrograms::PrepareKernels(const proto::Task& task, KernelRun kernels,
                                                         const TaskArguments& arguments,
                                                         int stream) {
  const bool computes = !kernels[0]->has_collective();
  return {stream,
          computes ? own_.device().PrepareTask(kernels, arguments)
                   : PrepareBatch(kernels, arguments, stream),
          static_cast<int>(kernels.data() - task.kernels().data()), computes};
}

PreparedPrograms::Entry PreparedPrograms::Signal(int stream, int event, bool records) {
  return {.stream = stream, .event = &own_.EventOf(event), .records = records, .is_seen = false};
}

TaskArguments PreparedPrograms::ArgumentsOf(const proto::RunTask& run) const {
  const proto::Mesh& mesh = MeshOf(plan_, place_.mesh);
  TaskArguments arguments = {.scratch = addresses_.back(),
                             .first_row = run.first_row(),
                             .place = PlaceIn(mesh, place_.position)};
  for (const int buffer : run.buffers()) {
    // The verifier checks only the slots that a task uses.
    const bool exists = buffer >= 0 && buffer < mesh.buffers_size();
    arguments.slots.push_back(exists ? Address(buffer) : nullptr);
  }
  return arguments;
}

std::unique_ptr<Operation> PreparedPrograms::PrepareBatch(KernelRun kernels,
                                                          const TaskArguments& arguments,
                                                          int stream) {
  const MeshAxes axes = kernels[0]->collective().tiles().axes();
  const std::vector<DeviceId> devices =
      DevicesAlong(MeshOf(plan_, place_.mesh), place_.position, axes);
  Communicator& communicator =
      own_.CommunicatorOf(MeshCommunicatorId(own_.first_plan(), devices[0], axes, stream), devices,
                          /*runs_beside=*/stream != 0);
  if (IsCounted(kernels[0]->collective()))
    return communicator.PrepareCounted(CountedAllToAllOf(*kernels[0], arguments.slots));
  std::vector<Collective> batch;
  for (const proto::Kernel* kernel : kernels) {
    batch.push_back(CollectiveOf(*kernel, arguments.place, arguments.slots));
  }
  return communicator.Prepare(batch);
}

std::unique_ptr<Operation> PreparedPrograms::PrepareTransfer(const proto::Transfer& transfer,
                                                             bool sending) {
  const int senders = plan_.meshes(plan_.groups(transfer.group()).meshes(0)).devices_size();
  std::vector<Collective> messages;
  for (const proto::Transfer::Part& part : transfer.parts()) {
    AddMessages(plan_.routes(part.route()), {sending, place_.position, senders},
                Address(part.buffer()), messages);
  }
  return CommunicatorOf(transfer.group(), /*runs_beside=*/true).Prepare(messages);
}

std::unique_ptr<Operation> PreparedPrograms::PrepareAllReduce(const proto::AllReduce& all_reduce) {
  std::byte* const values = Address(all_reduce.buffer());
  return CommunicatorOf(all_reduce.group(), /*runs_beside=*/false)
      .Prepare({{.kind = Collective::Kind::kAllReduce,
                 .dtype = DType::kFloat32,
                 .input = values,
                 .output = values,
                 .count = all_reduce.count()}});
}

Communicator& PreparedPrograms::CommunicatorOf(int group, bool runs_beside) {
  return own_.CommunicatorOf(group_ids_[group], GroupDevices(plan_, group), runs_beside);
}

}  // namespace pipeshard
