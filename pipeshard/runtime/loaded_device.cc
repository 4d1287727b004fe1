#include "pipeshard/runtime/loaded_device.h"

#include <algorithm>

#include "pipeshard/base/status.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<LoadedDevice>> LoadedDevice::Load(
    const proto::Plan& plan, const std::vector<DevicePlace>& places, int id, Backend& backend) {
  const int mesh = places[id].mesh;
  ASSIGN_OR_RETURN(auto device, backend.CreateDevice(ArenaBytes(plan.meshes(mesh))));
  std::unique_ptr<LoadedDevice> loaded(new LoadedDevice(plan, places, id, std::move(device)));
  loaded->AddStreams();
  for (const proto::Program& program : plan.programs()) {
    std::vector<Instruction>& code = loaded->programs_.emplace_back();
    for (const proto::Instruction& instruction : program.meshes(mesh).instructions()) {
      code.push_back(loaded->Prepare(instruction));
    }
  }
  return loaded;
}

LoadedDevice::LoadedDevice(const proto::Plan& plan, const std::vector<DevicePlace>& places, int id,
                           std::unique_ptr<Device> device)
    : plan_(plan), places_(places), id_(id), place_(places[id]), device_(std::move(device)) {}

// After a failed run, channels may still be reading an operation's list of messages.
LoadedDevice::~LoadedDevice() { communicators_.clear(); }

absl::Status LoadedDevice::Run(int program) {
  for (const Instruction& instruction : programs_[program]) {
    if (instruction.kind == proto::Instruction::kRecord) {
      instruction.stream->Record(*instruction.event);
    } else if (instruction.kind == proto::Instruction::kWait) {
      instruction.stream->Wait(*instruction.event);
    } else {
      for (const auto& operation : instruction.operations) {
        instruction.stream->Enqueue(*operation, instruction.name);
      }
    }
  }
  return device_->Synchronize();
}

std::byte* LoadedDevice::Address(int buffer, int64_t offset) const {
  return device_->arena() + plan_.meshes(place_.mesh).buffers(buffer).offset() + offset;
}

void LoadedDevice::AddStreams() {
  for (int stream = 0; stream < kMaxStreams; ++stream) {
    int64_t capacity = 0;
    for (const proto::Program& program : plan_.programs()) {
      int64_t entries = 0;
      for (const proto::Instruction& instruction : program.meshes(place_.mesh).instructions()) {
        if (instruction.stream() != stream) continue;
        entries += 1 + (instruction.has_run() ? std::ssize(RunsOf(instruction.run())) : 0);
      }
      capacity = std::max(capacity, entries);
    }
    if (capacity > 0) streams_[stream] = &device_->AddStream(static_cast<int>(capacity));
  }
}

LoadedDevice::Instruction LoadedDevice::Prepare(const proto::Instruction& instruction) {
  Instruction prepared = {.kind = instruction.kind_case(),
                          .stream = streams_[instruction.stream()]};
  if (instruction.has_record() || instruction.has_wait()) {
    prepared.event = EventOf(instruction.has_record() ? instruction.record() : instruction.wait());
    return prepared;
  }
  prepared.name = Describe(plan_, instruction);
  if (instruction.has_run()) {
    const TaskArguments arguments = ArgumentsOf(instruction.run());
    for (const KernelRun kernels : RunsOf(instruction.run())) {
      prepared.operations.push_back(kernels[0]->has_collective()
                                        ? PrepareBatch(kernels, arguments, instruction.stream())
                                        : device_->PrepareTask(kernels, arguments));
    }
  } else if (instruction.has_send()) {
    prepared.operations.push_back(PrepareTransfer(instruction.send(), /*sending=*/true));
  } else if (instruction.has_receive()) {
    prepared.operations.push_back(PrepareTransfer(instruction.receive(), /*sending=*/false));
  } else {
    prepared.operations.push_back(PrepareAllReduce(instruction.all_reduce()));
  }
  return prepared;
}

// Each is either kernels that compute, or one batch of collectives.
std::vector<KernelRun> LoadedDevice::RunsOf(const proto::RunTask& run) const {
  const proto::Task& task = plan_.tasks(TaskAt(plan_.task_sets(run.task_set()), place_.position));
  std::vector<KernelRun> runs;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const proto::Kernel& kernel = task.kernels(i);
    const bool joins = kernel.has_collective() ? kernel.collective().joins_previous()
                                               : i > 0 && !task.kernels(i - 1).has_collective();
    if (!joins) runs.emplace_back(task.kernels().data() + i, 0);
    runs.back() = {runs.back().data(), runs.back().size() + 1};
  }
  return runs;
}

TaskArguments LoadedDevice::ArgumentsOf(const proto::RunTask& run) const {
  const proto::Mesh& mesh = plan_.meshes(place_.mesh);
  const proto::TaskSet& set = plan_.task_sets(run.task_set());
  TaskArguments arguments = {
      .scratch = device_->arena() + BufferBytes(mesh),
      .tile_offset =
          run.first_row() + (set.tile_offsets().empty() ? 0 : set.tile_offsets(place_.position))};
  for (const int buffer : run.buffers()) {
    // The verifier checks only the slots that a task uses.
    const bool exists = buffer >= 0 && buffer < mesh.buffers_size();
    arguments.slots.push_back(exists ? Address(buffer) : nullptr);
  }
  return arguments;
}

std::unique_ptr<Operation> LoadedDevice::PrepareBatch(KernelRun kernels,
                                                      const TaskArguments& arguments, int stream) {
  const auto address = [&](const proto::View& view) {
    return arguments.slots[view.slot()] + view.offset();
  };
  std::vector<Collective> batch;
  for (const proto::Kernel* kernel : kernels) {
    batch.push_back({.kind = Collective::Kind::kAllReduce,
                     .dtype = ToDType(kernel->inputs(0).type()),
                     .input = address(kernel->inputs(0)),
                     .output = address(kernel->outputs(0)),
                     .count = kernel->inputs(0).shape(0)});
  }
  // Each stream has a communicator of its own, so that one never queues behind another.
  const int id = plan_.groups_size() + place_.mesh * kMaxStreams + stream;
  const auto& devices = plan_.meshes(place_.mesh).devices();
  return CommunicatorOf(id, {devices.begin(), devices.end()}).Prepare(batch);
}

std::unique_ptr<Operation> LoadedDevice::PrepareTransfer(const proto::Transfer& transfer,
                                                         bool sending) {
  const int senders = plan_.meshes(plan_.groups(transfer.group()).meshes(0)).devices_size();
  std::vector<Collective> messages;
  for (const proto::Transfer::Part& part : transfer.parts()) {
    for (const proto::Route::Piece& piece : plan_.routes(part.route()).pieces()) {
      if ((sending ? piece.source_device() : piece.target_device()) != place_.position) continue;
      std::byte* const start =
          Address(part.buffer(), sending ? piece.source_offset() : piece.target_offset());
      messages.push_back(
          {.kind = sending ? Collective::Kind::kSend : Collective::Kind::kReceive,
           .input = start,
           .output = start,
           .count = piece.bytes(),
           .peer = sending ? senders + piece.target_device() : piece.source_device()});
    }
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
    spec.members.push_back({device, places_[device].host});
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
