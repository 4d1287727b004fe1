#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/executor/device_trace.h"

namespace pipeshard {

// One device with its part of a plan, prepared so that running a program allocates nothing.
class LoadedDevice {
 public:
  struct Tracing {
    int64_t entries = 0;       // The most that are timed, of the program of steps.
    bool each_kernel = false;  // Whether a kernel is an entry of its own.
  };

  // `places` is DevicePlaces(plan), `gpu_hosts` is GpuHosts(plan), and device `id` must not be
  // idle. The plan, the places and the back end must outlive the result.
  static absl::StatusOr<std::unique_ptr<LoadedDevice>> Load(const proto::Plan& plan,
                                                            const std::vector<DevicePlace>& places,
                                                            const std::vector<bool>& gpu_hosts,
                                                            int id, Backend& backend,
                                                            Tracing tracing);
  ~LoadedDevice();

  // Runs a program, given by its index in the plan, on the thread that called Load. Only the
  // program of steps can be timed.
  absl::Status Run(int program, bool is_timed);
  // What the tasks' kernels took in the latest run, which was timed. Waits do not count.
  double ComputeSeconds() const;

  Device& device() const { return *device_; }
  DeviceTrace& trace() { return trace_; }
  std::byte* Address(int buffer, int64_t offset = 0) const;

 private:
  // What a stream gets: an operation, or else the instruction's record or wait.
  struct Entry {
    std::unique_ptr<Operation> operation;
    int first_kernel = 0;
    bool computes = false;
    Timing* timing = nullptr;  // In every run if it is the trace's, and else in timed ones.
    bool is_traced = false;
  };
  struct Instruction {
    int stream = 0;
    bool records = false;
    Event* event = nullptr;
    std::vector<Entry> entries;
    std::string name;
  };
  using Code = std::vector<Instruction>;

  LoadedDevice(const proto::Plan& plan, const std::vector<DevicePlace>& places,
               std::vector<bool> gpu_hosts, int id, std::unique_ptr<Device> device,
               Tracing tracing);

  void AddStreams();
  void AddTimings(Code& code, int64_t most);
  Instruction Prepare(const proto::MeshProgram& program, int index);
  std::vector<Entry> PrepareRun(const proto::RunTask& run, int stream);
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
  const std::vector<bool> gpu_hosts_;
  const int id_;
  const DevicePlace place_;
  const Tracing tracing_;
  DeviceTrace trace_;
  std::deque<Timing> untraced_timings_;
  std::vector<const Timing*> compute_timings_;
  std::unique_ptr<Device> device_;
  std::array<Stream*, kMaxStreams> streams_ = {};
  std::map<int, std::unique_ptr<Event>> events_;
  std::map<int, std::unique_ptr<Communicator>> communicators_;  // By id.
  std::vector<Code> programs_;
};

}  // namespace pipeshard
