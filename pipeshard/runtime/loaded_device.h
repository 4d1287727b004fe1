#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/plan/queries.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

// One device with its part of a plan, prepared so that running a program allocates nothing.
class LoadedDevice {
 public:
  // `places` is DevicePlaces(plan), and device `id` must not be idle. The plan, the places and the
  // back end must outlive the result.
  static absl::StatusOr<std::unique_ptr<LoadedDevice>> Load(const proto::Plan& plan,
                                                            const std::vector<DevicePlace>& places,
                                                            int id, Backend& backend);
  ~LoadedDevice();

  // Runs a program, given by its index in the plan, on the thread that called Load.
  absl::Status Run(int program);

  Device& device() const { return *device_; }
  std::byte* Address(int buffer, int64_t offset = 0) const;

 private:
  struct Instruction {
    proto::Instruction::KindCase kind = proto::Instruction::KIND_NOT_SET;
    Stream* stream = nullptr;
    Event* event = nullptr;
    std::vector<std::unique_ptr<Operation>> operations;
    std::string name;
  };

  LoadedDevice(const proto::Plan& plan, const std::vector<DevicePlace>& places, int id,
               std::unique_ptr<Device> device);

  void AddStreams();
  Instruction Prepare(const proto::Instruction& instruction);
  std::vector<KernelRun> RunsOf(const proto::RunTask& run) const;
  TaskArguments ArgumentsOf(const proto::RunTask& run) const;
  std::unique_ptr<Operation> PrepareBatch(KernelRun kernels, const TaskArguments& arguments,
                                          int stream);
  std::unique_ptr<Operation> PrepareTransfer(const proto::Transfer& transfer, bool sending);
  std::unique_ptr<Operation> PrepareAllReduce(const proto::AllReduce& all_reduce);
  Communicator& CommunicatorOf(int group);
  Communicator& CommunicatorOf(int id, const std::vector<int>& devices);
  Event* EventOf(int number);

  const proto::Plan& plan_;
  const std::vector<DevicePlace>& places_;
  const int id_;
  const DevicePlace place_;
  std::unique_ptr<Device> device_;
  std::array<Stream*, kMaxStreams> streams_ = {};
  std::map<int, std::unique_ptr<Event>> events_;
  std::map<int, std::unique_ptr<Communicator>> communicators_;  // By id.
  std::vector<std::vector<Instruction>> programs_;
};

}  // namespace pipeshard
