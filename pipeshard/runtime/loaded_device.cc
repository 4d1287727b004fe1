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
      instruction.stream->Enqueue(*instruction.operation, instruction.name);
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
      const auto& code = program.meshes(place_.mesh).instructions();
      capacity = std::max<int64_t>(
          capacity, std::count_if(code.begin(), code.end(), [&](const auto& instruction) {
            return instruction.stream() == stream;
          }));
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
    prepared.operation = PrepareRun(instruction.run());
  } else if (instruction.has_send()) {
    prepared.operation = PrepareTransfer(instruction.send(), /*sending=*/true);
  } else if (instruction.has_receive()) {
    prepared.operation = PrepareTransfer(instruction.receive(), /*sending=*/false);
  } else {
    prepared.operation = PrepareAllReduce(instruction.all_reduce());
  }
  return prepared;
}

std::unique_ptr<Operation> LoadedDevice::PrepareRun(const proto::RunTask& run) {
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
  return device_->PrepareTask(plan_.tasks(TaskAt(set, place_.position)), std::move(arguments));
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
  const std::byte* input = values;
  if (all_reduce.once_per_mesh() && place_.position != 0) {
    // Adding -0 changes no value; adding +0 would change -0.
    input = reinterpret_cast<std::byte*>(zeros_.emplace_back(all_reduce.count(), -0.0F).data());
  }
  return CommunicatorOf(all_reduce.group())
      .Prepare({{.kind = Collective::Kind::kAllReduce,
                 .dtype = DType::kFloat32,
                 .input = input,
                 .output = values,
                 .count = all_reduce.count()}});
}

Communicator& LoadedDevice::CommunicatorOf(int group) {
  std::unique_ptr<Communicator>& communicator = communicators_[group];
  if (communicator != nullptr) return *communicator;
  CommunicatorSpec spec = {.id = group};
  for (const int device : GroupDevices(plan_, group)) {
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
