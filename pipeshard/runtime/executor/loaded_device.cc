#include "pipeshard/runtime/executor/loaded_device.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/runtime/executor/instruction_name.h"
#include "pipeshard/runtime/executor/plan_communication.h"

namespace pipeshard {
namespace {

// Each is either kernels that compute, or one batch of collectives.
std::vector<KernelRun> RunsOf(const proto::Task& task, bool each_kernel) {
  std::vector<KernelRun> runs;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const proto::Kernel& kernel = task.kernels(i);
    const bool joins = kernel.has_collective()
                           ? kernel.collective().joins_previous()
                           : !each_kernel && i > 0 && !task.kernels(i - 1).has_collective();
    if (!joins) runs.emplace_back(task.kernels().data() + i, 0);
    runs.back() = {runs.back().data(), runs.back().size() + 1};
  }
  return runs;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LoadedDevice>> LoadedDevice::Load(
    const proto::Plan& plan, const std::vector<DevicePlace>& places,
    const std::vector<bool>& gpu_hosts, int id, Backend& backend, Tracing tracing) {
  const int mesh = places[id].mesh;
  const auto first = std::ranges::find(places, places[id].host, &DevicePlace::host);
  const int index = id - static_cast<int>(first - places.begin());
  ASSIGN_OR_RETURN(auto device, backend.CreateDevice(index, ArenaBytes(plan.meshes(mesh))));
  std::unique_ptr<LoadedDevice> loaded(
      new LoadedDevice(plan, places, gpu_hosts, id, std::move(device), tracing));
  for (const proto::Program& program : plan.programs()) {
    Code& code = loaded->programs_.emplace_back();
    for (int next = 0; next < program.meshes(mesh).instructions_size(); ++next) {
      code.push_back(loaded->Prepare(program.meshes(mesh), next));
    }
    if (&program == &ProgramOfSteps(plan)) loaded->AddTimings(code, tracing.entries);
  }
  loaded->AddStreams();
  RETURN_IF_ERROR(loaded->device().FinishLoading());
  return loaded;
}

LoadedDevice::LoadedDevice(const proto::Plan& plan, const std::vector<DevicePlace>& places,
                           std::vector<bool> gpu_hosts, int id, std::unique_ptr<Device> device,
                           Tracing tracing)
    : plan_(plan),
      places_(places),
      gpu_hosts_(std::move(gpu_hosts)),
      id_(id),
      place_(places[id]),
      tracing_(tracing),
      device_(std::move(device)) {}

// After a failed run, channels may still be reading an operation's list of messages.
LoadedDevice::~LoadedDevice() { communicators_.clear(); }

absl::Status LoadedDevice::Run(int program, bool is_timed) {
  if (is_timed) {
    for (Timing& timing : untraced_timings_) timing.begin = timing.end = 0;
  }
  for (const Instruction& instruction : programs_[program]) {
    Stream* const stream = streams_[instruction.stream];
    for (const Entry& entry : instruction.entries) {
      if (entry.operation != nullptr) {
        stream->Enqueue(*entry.operation, instruction.name);
      } else if (instruction.records) {
        stream->Record(*instruction.event);
      } else {
        stream->Wait(*instruction.event);
      }
      if (entry.is_traced || (is_timed && entry.computes)) stream->TimeLast(*entry.timing);
    }
  }
  return device_->Synchronize();
}

double LoadedDevice::ComputeSeconds() const {
  int64_t nanoseconds = 0;
  for (const Timing* timing : compute_timings_) nanoseconds += timing->end - timing->begin;
  return static_cast<double>(nanoseconds) * 1e-9;
}

std::byte* LoadedDevice::Address(int buffer, int64_t offset) const {
  return device_->arena() + plan_.meshes(place_.mesh).buffers(buffer).offset() + offset;
}

void LoadedDevice::AddStreams() {
  for (int stream = 0; stream < kMaxStreams; ++stream) {
    int64_t capacity = 0;
    for (const Code& code : programs_) {
      int64_t entries = 0;
      for (const Instruction& instruction : code) {
        if (instruction.stream == stream) entries += std::ssize(instruction.entries);
      }
      capacity = std::max(capacity, entries);
    }
    if (capacity > 0) streams_[stream] = &device_->AddStream(static_cast<int>(capacity));
  }
}

void LoadedDevice::AddTimings(Code& code, int64_t most) {
  int64_t entries = 0;
  for (const Instruction& instruction : code) {
    if (!instruction.records) entries += std::ssize(instruction.entries);
  }
  trace_ = DeviceTrace(std::min(entries, most));
  for (int index = 0; index < std::ssize(code); ++index) {
    if (code[index].records) continue;
    for (Entry& entry : code[index].entries) {
      entry.timing = trace_.Add(index, entry.first_kernel);
      entry.is_traced = entry.timing != nullptr;
      if (!entry.computes) continue;
      if (!entry.is_traced) entry.timing = &untraced_timings_.emplace_back();
      compute_timings_.push_back(entry.timing);
    }
  }
}

LoadedDevice::Instruction LoadedDevice::Prepare(const proto::MeshProgram& program, int index) {
  const proto::Instruction& instruction = program.instructions(index);
  Instruction prepared = {.stream = instruction.stream(), .records = instruction.has_record()};
  if (instruction.has_record() || instruction.has_wait()) {
    prepared.event = EventOf(instruction.has_record() ? instruction.record() : instruction.wait());
    prepared.entries.emplace_back();
    return prepared;
  }
  prepared.name = NameInstruction(plan_, place_.mesh, program, index);
  if (instruction.has_run()) {
    prepared.entries = PrepareRun(instruction.run(), instruction.stream());
  } else if (instruction.has_send()) {
    prepared.entries.push_back({PrepareTransfer(instruction.send(), /*sending=*/true)});
  } else if (instruction.has_receive()) {
    prepared.entries.push_back({PrepareTransfer(instruction.receive(), /*sending=*/false)});
  } else {
    prepared.entries.push_back({PrepareAllReduce(instruction.all_reduce())});
  }
  return prepared;
}

std::vector<LoadedDevice::Entry> LoadedDevice::PrepareRun(const proto::RunTask& run, int stream) {
  const proto::Task& task = plan_.tasks(TaskAt(plan_.task_sets(run.task_set()), place_.position));
  const TaskArguments arguments = ArgumentsOf(run);
  std::vector<Entry> entries;
  for (const KernelRun kernels : RunsOf(task, tracing_.each_kernel)) {
    const bool computes = !kernels[0]->has_collective();
    entries.push_back({computes ? device_->PrepareTask(kernels, arguments)
                                : PrepareBatch(kernels, arguments, stream),
                       static_cast<int>(kernels.data() - task.kernels().data()), computes});
  }
  return entries;
}

TaskArguments LoadedDevice::ArgumentsOf(const proto::RunTask& run) const {
  const proto::Mesh& mesh = plan_.meshes(place_.mesh);
  TaskArguments arguments = {.scratch = device_->arena() + BufferBytes(mesh),
                             .first_row = run.first_row(),
                             .place = PlaceIn(mesh, place_.position)};
  for (const int buffer : run.buffers()) {
    // The verifier checks only the slots that a task uses.
    const bool exists = buffer >= 0 && buffer < mesh.buffers_size();
    arguments.slots.push_back(exists ? Address(buffer) : nullptr);
  }
  return arguments;
}

std::unique_ptr<Operation> LoadedDevice::PrepareBatch(KernelRun kernels,
                                                      const TaskArguments& arguments, int stream) {
  std::vector<Collective> batch;
  for (const proto::Kernel* kernel : kernels) {
    batch.push_back(CollectiveOf(*kernel, arguments.place, arguments.slots));
  }
  const proto::MeshAxes axes = kernels[0]->collective().tiles().axes();
  std::vector<int> devices = arguments.place.GroupPositions(axes);
  for (int& device : devices) device = plan_.meshes(place_.mesh).devices(device);
  return CommunicatorOf(MeshCommunicatorId(plan_, devices[0], axes, stream), devices)
      .Prepare(batch);
}

std::unique_ptr<Operation> LoadedDevice::PrepareTransfer(const proto::Transfer& transfer,
                                                         bool sending) {
  const int senders = plan_.meshes(plan_.groups(transfer.group()).meshes(0)).devices_size();
  std::vector<Collective> messages;
  for (const proto::Transfer::Part& part : transfer.parts()) {
    AddMessages(plan_.routes(part.route()), {sending, place_.position, senders},
                Address(part.buffer()), messages);
  }
  return CommunicatorOf(transfer.group()).Prepare(messages);
}

std::unique_ptr<Operation> LoadedDevice::PrepareAllReduce(const proto::AllReduce& all_reduce) {
  std::byte* const values = Address(all_reduce.buffer());
  return CommunicatorOf(all_reduce.group())
      .Prepare({{.kind = Collective::Kind::kAllReduce,
                 .dtype = DType::kFloat32,
                 .input = values,
                 .output = values,
                 .count = all_reduce.count()}});
}

Communicator& LoadedDevice::CommunicatorOf(int group) {
  return CommunicatorOf(group, GroupDevices(plan_, group));
}

Communicator& LoadedDevice::CommunicatorOf(int id, const std::vector<int>& devices) {
  std::unique_ptr<Communicator>& communicator = communicators_[id];
  if (communicator != nullptr) return *communicator;
  CommunicatorSpec spec = {.id = id};
  for (const int device : devices) {
    if (device == id_) spec.rank = static_cast<int>(spec.members.size());
    const int host = places_[device].host;
    spec.members.push_back({.device = device, .host = host, .is_gpu = gpu_hosts_[host]});
  }
  communicator = device_->CreateCommunicator(std::move(spec));
  return *communicator;
}

Event* LoadedDevice::EventOf(int number) {
  std::unique_ptr<Event>& event = events_[number];
  if (event == nullptr) event = device_->CreateEvent();
  return event.get();
}

}  // namespace pipeshard
