#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/base/ids.h"
#include "pipeshard/plan/plan.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/executor/device_trace.h"
#include "pipeshard/runtime/executor/plan_communication.h"
#include "pipeshard/runtime/executor/watchdog.h"

namespace pipeshard {

class JobDevice;
class PreparedPrograms;

struct ExecutorOptions {
  int host = 0;
  // A run fails once nothing in the whole job has moved for this long.
  double timeout_seconds = 60;
  // A number that changes whenever other hosts make progress. It is asked for a few times in each
  // timeout, and only while this host stands still. Without it, only this host counts.
  std::function<int64_t()> progress_elsewhere;
  // How many spans of a step the devices of all hosts may time together, in equal shares.
  int64_t traced_spans = 0;
  bool traces_kernels = false;  // Whether each kernel of a task is a span of its own.
  // For KeepThreadOnCore. They are ignored unless there is one for each device, and those are CPUs.
  std::vector<int> cores;
};

absl::Status CheckExecutorOptions(const Plan& plan, const ExecutorOptions& options);

// One device's tile of a state.
struct TileId {
  int state = 0;
  int location = 0;                // Among the state's.
  int position = 0;                // In that location's mesh.
  bool is_of_latest_plan = false;  // The one that ran last, in place of the first.
};

struct TracedStep {
  int64_t step = 0;  // Counts the runs of the train or the infer program, from 1.
  std::vector<TracedSpan> spans;
};

// A device's part of each of its mesh's feeds, one after another.
struct DeviceFeeds {
  DeviceId device;
  absl::Span<const std::byte> bytes;
  std::unique_ptr<Upload> upload = nullptr;  // Of those, if they have gone ahead.
};

struct Fetched {
  absl::string_view name;
  float value = 0;
};

// Runs one host's part of a job's plans, with a thread for each device that is not idle. Only
// DescribeUnfinished, progress, error, ReadTrace and SendAhead may be called during another call.
class Executor {
 public:
  // The executor reports its failures to `error`, and stops once anything has been reported there.
  // That and the back end must outlive it.
  static absl::StatusOr<std::unique_ptr<Executor>> Load(Plan plan, Backend& backend,
                                                        FirstError& error, ExecutorOptions options);
  ~Executor();

  // Drops all programs, and gives each device a workspace of its mesh's size. After a refusal,
  // which is not final, only this call can load programs again.
  absl::Status ResizeWorkspace(absl::Span<const int64_t> bytes);
  // Prepares the programs of a plan from PlanSource::LowerFor under a new number above 0, or those
  // of the first plan under 0. Every host must load the same plans in the same order. An error is
  // final.
  absl::Status LoadPrograms(int number, const std::optional<Plan>& plan,
                            absl::Span<const int> dropped);

  // Connects the devices' communicators, between loading and running, under a run's deadline.
  // `keys` has those of all hosts, and the network must be connected. An error is final.
  absl::Status Connect(CommunicatorKeys keys, Detector detect);

  // Returns the fetches that lie on this host, which last until the next run. The calling thread is
  // the watchdog. The first error aborts every device, and all later calls return it too, because
  // the hosts are then out of step and state may be half updated. A run allocates nothing. `number`
  // is that of the plan, as for LoadPrograms.
  absl::StatusOr<absl::Span<const Fetched>> Run(absl::string_view program,
                                                absl::Span<const DeviceFeeds> feeds,
                                                Detector detect, int number = 0);

  // Brings feeds to the devices that have room for them, while an earlier run goes on.
  absl::Status SendAhead(absl::Span<DeviceFeeds> feeds) const;

  // The seconds for which each device's kernels ran, if the latest run was timed. Every
  // few steps of the first plan are, but not the first step.
  std::map<DeviceId, double> ComputeSeconds() const;

  // What a device has for one of its mesh's yields, after a run of the infer program.
  absl::StatusOr<std::string> ReadYield(DeviceId device, int yield) const;

  // Whether this host holds that tile, and it has those bytes.
  absl::Status CheckStateRange(const TileId& tile, int64_t offset, int64_t bytes) const;
  absl::Status WriteState(const TileId& tile, int64_t offset, absl::Span<const std::byte> bytes);
  absl::Status ReadState(const TileId& tile, int64_t offset, absl::Span<std::byte> bytes);

  // The latest step, as far as it has come, if it is one of the first plan. It also works after an
  // error.
  TracedStep ReadTrace() const;

  const proto::Plan& plan() const { return plan_; }

  // Those of its devices, once each. For after loading, before anything runs.
  std::set<std::string> notes() const;

  // These three are as the watchdog's.
  absl::Status error() const { return watchdog_->error(); }
  int64_t progress() const { return watchdog_->progress(); }
  std::vector<std::string> DescribeUnfinished() const { return watchdog_->DescribeUnfinished(); }

 private:
  // One of this host's devices that is not idle.
  struct LocalDevice {
    DeviceId id;
    DevicePlace place;
    std::unique_ptr<JobDevice> own;
    std::map<int, std::unique_ptr<PreparedPrograms>> programs;  // By number.
  };

  Executor(Plan plan, FirstError& error, ExecutorOptions options);

  absl::Status LoadDevices(Backend& backend);
  // Runs `work` on each device's thread, while nothing else may read the devices' programs.
  absl::Status ChangePrograms(absl::FunctionRef<absl::Status(LocalDevice&)> work);
  absl::Status Prepare(int number, const proto::Plan& plan);
  absl::Status Drop(const std::vector<int>& numbers);
  absl::Status Activate(int number);
  const proto::Plan& active_plan() const;
  const proto::Plan& PlanOf(const TileId& tile) const {
    return tile.is_of_latest_plan ? active_plan() : plan_;
  }
  // Null for a device that is idle, or of another host.
  const LocalDevice* Find(DeviceId id) const;
  // Null if the tile does not exist, or is on another host.
  const LocalDevice* FindHolder(const TileId& tile) const;
  std::byte* AddressOf(const TileId& tile, int64_t offset) const;
  void BeginStep(int number);
  absl::Status CopyFeeds(const proto::Program& program, absl::Span<const DeviceFeeds> feeds);
  absl::Status CopyFeeds(const proto::Program& program, const LocalDevice& local,
                         const DeviceFeeds& given);
  void StartWatchdog();
  absl::Status ReadFetches(const proto::Program& program);
  std::string PlaceOf(const LocalDevice& local) const;

  const Plan plan_owner_;
  const proto::Plan& plan_;
  FirstError& error_;
  const ExecutorOptions options_;
  const std::vector<DevicePlace> places_;
  std::vector<LocalDevice> locals_;  // In the order of their ids.
  GroupIds group_ids_;
  std::map<int, Plan> loaded_;  // By number.
  int active_ = 0;              // The number of the plan that ran last.
  std::vector<Fetched> fetched_;
  CommunicatorKeys keys_;  // A device may still read them after Connect has given up on it.
  bool is_timed_ = false;  // The latest run.
  std::unique_ptr<ThreadTeam> threads_;
  std::optional<Watchdog> watchdog_;  // Once the devices exist.

  mutable std::mutex mutex_;
  int64_t steps_ = 0;
  bool is_changing_programs_ = false;
};

}  // namespace pipeshard
