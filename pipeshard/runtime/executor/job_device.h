#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

// One device, with what all programs of a job share on it: memory, streams, events and
// communicators. It is used on the thread that created it.
class JobDevice {
 public:
  // `places` is DevicePlaces(first), `gpu_hosts` is GpuHosts(first), and device `id` must not be
  // idle. The plan, the places and the back end must outlive the result.
  static absl::StatusOr<std::unique_ptr<JobDevice>> Create(const proto::Plan& first,
                                                           const std::vector<DevicePlace>& places,
                                                           const std::vector<bool>& gpu_hosts,
                                                           DeviceId id, Backend& backend);

  Device& device() const { return *device_; }
  const DevicePlace& place() const { return places_[id_.value()]; }
  const proto::Plan& first_plan() const { return first_; }

  // To at least what the first plan needs. Whatever was prepared for the old one must be gone.
  absl::Status ResizeWorkspace(int64_t bytes);
  // Where each of the mesh's buffers begins, and last its scratch. Refuses a plan that does not
  // fit.
  absl::StatusOr<std::vector<std::byte*>> AddressesFor(const proto::Plan& plan) const;
  // In a buffer of the first plan's state.
  std::byte* StateAddress(const proto::Location& location) const;

  Stream& StreamOf(int number, int capacity);
  Event& EventOf(int number);
  Communicator& CommunicatorOf(int id, const std::vector<DeviceId>& devices, bool runs_beside);
  // After a failed run, channels may still be reading an operation's list of messages. So this
  // comes before the end of the operations.
  void CloseCommunicators() { communicators_.clear(); }

 private:
  JobDevice(const proto::Plan& first, const std::vector<DevicePlace>& places,
            std::vector<bool> gpu_hosts, DeviceId id)
      : first_(first), places_(places), gpu_hosts_(std::move(gpu_hosts)), id_(id) {}

  absl::StatusOr<int64_t> WorkspaceFor(const proto::Plan& plan) const;

  const proto::Plan& first_;
  const std::vector<DevicePlace>& places_;
  const std::vector<bool> gpu_hosts_;
  const DeviceId id_;
  std::unique_ptr<Device> device_;
  std::vector<int64_t> state_offsets_;  // By buffer of the first plan.
  int64_t least_workspace_bytes_ = 0;
  std::byte* workspace_ = nullptr;
  int64_t workspace_bytes_ = 0;
  std::array<Stream*, kMaxStreams> streams_ = {};
  std::map<int, std::unique_ptr<Event>> events_;
  std::map<int, std::unique_ptr<Communicator>> communicators_;  // By id.
};

}  // namespace pipeshard
