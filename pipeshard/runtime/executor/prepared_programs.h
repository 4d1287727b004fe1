#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/executor/device_trace.h"
#include "pipeshard/runtime/executor/job_device.h"

namespace pipeshard {

// One device's part of a plan, prepared so that running a program allocates nothing.
class PreparedPrograms {
 public:
  struct Tracing {
    int64_t entries = 0;       // The most that are timed, of the program of steps.
    bool each_kernel = false;  // Whether a kernel is an entry of its own.
  };

  // `group_ids` has the communicator of each of the plan's groups. The plan and the device must
  // outlive the result.
  static absl::StatusOr<std::unique_ptr<PreparedPrograms>> Create(const proto::Plan& plan,
                                                                  std::vector<int> group_ids,
                                                                  JobDevice& device,
                                                                  Tracing tracing);

  // Those of its constants that lie in the workspace, where other programs overwrite them.
  absl::Status WriteConstants();
  // Runs a program, given by its index in the plan, on the thread of its device. Only the
  // program of steps can be timed.
  absl::Status Run(int program, bool is_timed);
  // What the tasks' kernels took in the latest run, which was timed. Waits do not count.
  double ComputeSeconds() const;

  DeviceTrace& trace() { return trace_; }
  std::byte* Address(int buffer, int64_t offset = 0) const { return addresses_[buffer] + offset; }

 private:
  // What a stream gets: an operation, or else a record or a wait.
  struct Entry {
    int stream = 0;
    std::unique_ptr<Operation> operation = nullptr;
    int first_kernel = 0;
    bool computes = false;
    Event* event = nullptr;
    bool records = false;
    bool is_seen = true;       // In a trace.
    Timing* timing = nullptr;  // In every run if it is the trace's, and else in timed ones.
    bool is_traced = false;
  };
  struct Instruction {
    std::vector<Entry> entries;
    std::string name;
  };
  using Code = std::vector<Instruction>;

  PreparedPrograms(const proto::Plan& plan, std::vector<int> group_ids, JobDevice& device,
                   Tracing tracing, std::vector<std::byte*> addresses)
      : plan_(plan),
        group_ids_(std::move(group_ids)),
        own_(device),
        place_(device.place()),
        tracing_(tracing),
        addresses_(std::move(addresses)) {}

  void FindConstants();
  void AddStreams();
  void AddTimings(Code& code, int64_t most);
  Instruction Prepare(const proto::MeshProgram& program, int index);
  std::vector<Entry> PrepareRun(const proto::RunTask& run, int stream);
  Entry PrepareKernels(const proto::Task& task, KernelRun kernels, const TaskArguments& arguments,
                       int stream);
  Entry Signal(int stream, int event, bool records);
  TaskArguments ArgumentsOf(const proto::RunTask& run) const;
  std::unique_ptr<Operation> PrepareBatch(KernelRun kernels, const TaskArguments& arguments,
                                          int stream);
  std::unique_ptr<Operation> PrepareTransfer(const proto::Transfer& transfer, bool sending);
  std::unique_ptr<Operation> PrepareAllReduce(const proto::AllReduce& all_reduce);
  Communicator& CommunicatorOf(int group, bool runs_beside);

  const proto::Plan& plan_;
  const std::vector<int> group_ids_;
  JobDevice& own_;
  const DevicePlace place_;
  const Tracing tracing_;
  const std::vector<std::byte*> addresses_;  // From JobDevice::AddressesFor.
  std::vector<std::pair<const std::string*, std::byte*>> constants_;
  DeviceTrace trace_;
  std::deque<Timing> untraced_timings_;
  std::vector<const Timing*> compute_timings_;
  std::array<Stream*, kMaxStreams> streams_ = {};
  std::vector<Code> programs_;
};

}  // namespace pipeshard
