#include "pipeshard/runtime/executor/job_device.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/scratch.h"
#include "pipeshard/plan/query/memory_regions.h"
#include "pipeshard/plan/query/programs.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<JobDevice>> JobDevice::Create(const proto::Plan& first,
                                                             const std::vector<DevicePlace>& places,
                                                             const std::vector<bool>& gpu_hosts,
                                                             DeviceId id, Backend& backend) {
  std::unique_ptr<JobDevice> own(new JobDevice(first, places, gpu_hosts, id));
  const proto::Mesh& mesh = MeshOf(first, own->place().mesh);
  const MemoryRegions regions = RegionsOf(mesh, mesh);
  for (const MemoryRegions::Place& buffer : regions.buffers) {
    own->state_offsets_.push_back(buffer.offset);
  }
  ASSIGN_OR_RETURN(own->least_workspace_bytes_, own->WorkspaceFor(first));
  const auto first_of_host = std::ranges::find(places, own->place().host, &DevicePlace::host);
  const int index = id.value() - static_cast<int>(first_of_host - places.begin());
  ASSIGN_OR_RETURN(own->device_, backend.CreateDevice(index, regions.state_bytes));
  RETURN_IF_ERROR(own->ResizeWorkspace(WorkspaceBytes(mesh, mesh)));
  int64_t fed_bytes = 0;
  for (const proto::Feed& feed : MeshOf(ProgramOfSteps(first), own->place().mesh).feeds())
    fed_bytes += FeedBytes(first, feed, own->place().position);
  RETURN_IF_ERROR(own->device_->ReserveUploads(fed_bytes, mesh.communicator_bytes()));
  return own;
}

// The scratch is what this release's kernels need, which is no part of the plan's format.
absl::StatusOr<int64_t> JobDevice::WorkspaceFor(const proto::Plan& plan) const {
  const bool is_gpu = gpu_hosts_[place().host];
  std::map<int, int64_t> by_task;
  int64_t scratch = 0;
  for (const proto::Program& program : plan.programs()) {
    for (const proto::Instruction& instruction : MeshOf(program, place().mesh).instructions()) {
      if (!instruction.has_run()) continue;
      const int task = TaskAt(plan.task_sets(instruction.run().task_set()), place().position);
      const auto [need, is_new] = by_task.try_emplace(task);
      for (int i = 0; is_new && i < plan.tasks(task).kernels_size(); ++i) {
        const proto::Kernel& kernel = plan.tasks(task).kernels(i);
        need->second = std::max(need->second, ScratchBytes(kernel, is_gpu));
      }
      if (is_gpu && need->second > 0 && instruction.stream() != 0) {
        return InvalidArgument("only stream 0 of a GPU may use its scratch");
      }
      scratch = std::max(scratch, need->second);
    }
  }
  return RegionsOf(MeshOf(plan, place().mesh), MeshOf(first_, place().mesh)).scratch_offset +
         scratch;
}

absl::Status JobDevice::ResizeWorkspace(int64_t bytes) {
  bytes = std::max(bytes, least_workspace_bytes_);
  workspace_ = nullptr;
  ASSIGN_OR_RETURN(workspace_, device_->ReplaceWorkspace(bytes));
  workspace_bytes_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::byte*>> JobDevice::AddressesFor(const proto::Plan& plan) const {
  ASSIGN_OR_RETURN(const int64_t needed,
                   &plan == &first_ ? least_workspace_bytes_ : WorkspaceFor(plan));
  if (workspace_ == nullptr || needed > workspace_bytes_) {
    return InvalidArgument("the programs need a workspace of ", needed, " bytes");
  }
  const MemoryRegions regions = RegionsOf(MeshOf(plan, place().mesh), MeshOf(first_, place().mesh));
  std::vector<std::byte*> addresses;
  addresses.reserve(regions.buffers.size() + 1);
  for (const auto& [is_in_workspace, offset] : regions.buffers) {
    addresses.push_back((is_in_workspace ? workspace_ : device_->arena()) + offset);
  }
  addresses.push_back(workspace_ + regions.scratch_offset);
  return addresses;
}

std::byte* JobDevice::StateAddress(const proto::Location& location) const {
  return device_->arena() + state_offsets_[location.buffer()] + location.offset();
}

Stream& JobDevice::StreamOf(int number, int capacity) {
  if (streams_[number] == nullptr) streams_[number] = &device_->AddStream(capacity);
  streams_[number]->Reserve(capacity);
  return *streams_[number];
}

Event& JobDevice::EventOf(int number) {
  std::unique_ptr<Event>& event = events_[number];
  if (event == nullptr) event = device_->CreateEvent();
  return *event;
}

Communicator& JobDevice::CommunicatorOf(int id, const std::vector<DeviceId>& devices,
                                        bool runs_beside) {
  std::unique_ptr<Communicator>& communicator = communicators_[id];
  if (communicator != nullptr) return *communicator;
  CommunicatorSpec spec = {.id = id, .runs_beside = runs_beside};
  for (const DeviceId device : devices) {
    if (device == id_) spec.rank = static_cast<int>(spec.members.size());
    const int host = places_[device.value()].host;
    spec.members.push_back({.device = device, .host = host, .is_gpu = gpu_hosts_[host]});
  }
  communicator = device_->CreateCommunicator(std::move(spec));
  return *communicator;
}

}  // namespace pipeshard
