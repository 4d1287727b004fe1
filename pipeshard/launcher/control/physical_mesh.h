// A plan's meshes once workers hold their devices.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/launcher/control/task_series.h"
#include "pipeshard/launcher/control/trace.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

// The devices of one mesh, and the hosts that they are on.
class PhysicalMesh {
 public:
  PhysicalMesh(const proto::Plan& plan, MeshId id, const std::vector<DevicePlace>& places);

  // The host of each device, in order.
  const std::vector<int>& hosts() const { return hosts_; }
  // "mesh 1 (devices 2, 3)", naming the devices of that host only.
  std::string DescribePart(int host) const;

  // Adds each device's rows to the request of its host.
  void AddFeeds(const proto::Plan& plan, const proto::Program& program, const InputValues& values,
                std::map<int, proto::RunProgramRequest>& requests) const;

 private:
  MeshId id_;
  std::vector<DeviceId> devices_;  // Both by position.
  std::vector<int> hosts_;
};

// One run of a program, which has been sent to the workers.
class ProgramRun {
 public:
  // The program's fetches, by name.
  absl::StatusOr<std::map<std::string, float>> Wait();
  // By host. They are filled once Wait has succeeded.
  const std::map<int, const proto::RunProgramResponse*>& responses() const { return responses_; }
  // Cancels the run where it is still open, and adds what the other hosts have sent to `trace`.
  absl::Status EndInto(Trace& trace);

 private:
  friend class PhysicalMeshGroup;

  std::unique_ptr<TaskSeries> series_;
  std::map<int, const proto::RunProgramResponse*> responses_;  // By host.
};

// How the workers run a plan.
struct WorkerSettings {
  TransportKind transport = TransportKind::kAutomatic;
  bool is_traced = false;
  bool traces_kernels = false;
  Attempt attempt = {};
};

// One of the programs that the workers have loaded.
struct ProgramCall {
  const proto::Plan& plan;
  const proto::Program& program;
  int number = 0;  // These two are as in RunProgramRequest.
};

// Refuses a plan whose batches are too large for the calls to its workers.
absl::Status CheckFeedSizes(const proto::Plan& plan);

// All meshes of a plan, with the workers that they share. It must outlive its series and runs.
class PhysicalMeshGroup {
 public:
  // Gets workers, leases and checks them, has them load the plan and connects them. `plan` must
  // outlive the group.
  static absl::StatusOr<std::unique_ptr<PhysicalMeshGroup>> Form(const proto::Plan& plan,
                                                                 WorkerProvider& provider,
                                                                 const WaitLimits& limits,
                                                                 const WorkerSettings& settings);

  const proto::Plan& plan() const { return plan_; }
  const WorkerLease& lease() const { return client_.lease(); }
  const PhysicalMesh& mesh(MeshId id) const { return meshes_[id]; }
  std::vector<std::string> notes() const;
  // Those whose workers have asked the job to save and leave.
  std::vector<int> DrainingHosts() const;

  const WaitLimits& limits() const { return limits_; }
  // Any thread may call it. `cancel` takes the place of the job's own flag.
  std::unique_ptr<TaskSeries> NewSeries(std::string name,
                                        const std::atomic<bool>* cancel = nullptr);
  // Workers run programs in the order of these calls. `requests` has the hosts' reads, if any.
  ProgramRun StartProgram(const ProgramCall& call, const InputValues& values,
                          std::string series_name,
                          std::map<int, proto::RunProgramRequest> requests = {});

  // These two are as the worker's calls of their names, and need every run to have ended. The
  // first returns a worker's refusal, which is empty if all have room.
  absl::StatusOr<std::string> ResizeWorkspace(const std::vector<int64_t>& bytes);
  absl::Status LoadPrograms(const proto::LoadProgramsRequest& request);

  // Compares the workers' clocks with this one's, for an empty trace.
  absl::StatusOr<Trace> BeginTrace();
  // Adds the latest step of each worker that answers soon. It suits a job that has failed.
  absl::Status CollectLatestStep(Trace& trace);

 private:
  PhysicalMeshGroup(const proto::Plan& plan, std::unique_ptr<WorkerLease> lease,
                    const WaitLimits& limits, const Attempt& attempt);
  // Returns what the hosts need in order to meet.
  absl::StatusOr<proto::ConnectRequest> LoadPlan(const WorkerSettings& settings);
  absl::Status Connect(const proto::ConnectRequest& request);

  const proto::Plan& plan_;
  WaitLimits limits_;
  WorkerClient client_;
  IdVector<MeshId, PhysicalMesh> meshes_;
  std::map<int, std::string> work_by_host_;  // What a host's task is called in a report.
  std::set<std::string> device_notes_;
  int64_t next_sequence_ = 0;
};

}  // namespace pipeshard
