#include "pipeshard/launcher/control/physical_mesh.h"

#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/control/failure_report.h"
#include "pipeshard/launcher/control/held_workers.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/programs.h"

namespace pipeshard {

// A host's rows for one step travel in one message.
absl::Status CheckFeedSizes(const proto::Plan& plan) {
  const proto::Program& program = ProgramOfSteps(plan);
  std::vector<int64_t> bytes_by_host(plan.devices_per_host_size());
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (!place.mesh.valid()) continue;
    for (const proto::Feed& feed : MeshOf(program, place.mesh).feeds()) {
      bytes_by_host[place.host] += FeedBytes(plan, feed, place.position);
      if (bytes_by_host[place.host] > kMaxCallBytes) {
        return InvalidArgument("host ", place.host, " would get more than ",
                               FormatBytes(kMaxCallBytes),
                               " of data in a step; use a smaller batch or more hosts");
      }
    }
  }
  return absl::OkStatus();
}

PhysicalMesh::PhysicalMesh(const proto::Plan& plan, MeshId id,
                           const std::vector<DevicePlace>& places)
    : id_(id) {
  for (const int device : plan.meshes(id.value()).devices()) {
    devices_.emplace_back(device);
    hosts_.push_back(places[device].host);
  }
}

std::string PhysicalMesh::DescribePart(int host) const {
  std::vector<int> devices;
  for (int position = 0; position < std::ssize(hosts_); ++position) {
    if (hosts_[position] == host) devices.push_back(devices_[position].value());
  }
  return absl::StrCat("mesh ", id_.value(), devices.size() == 1 ? " (device " : " (devices ",
                      absl::StrJoin(devices, ", "), ")");
}

void PhysicalMesh::AddFeeds(const proto::Plan& plan, const proto::Program& program,
                            const InputValues& values,
                            std::map<int, proto::RunProgramRequest>& requests) const {
  for (int position = 0; position < std::ssize(hosts_); ++position) {
    proto::RunProgramRequest::DeviceFeeds& feeds = *requests[hosts_[position]].add_feeds();
    feeds.set_device(devices_[position].value());
    for (const proto::Feed& feed : program.meshes(id_.value()).feeds()) {
      const int64_t start =
          FeedRows(plan, feed, position).begin * RowBytes(plan.inputs(feed.input()));
      const auto rows =
          values[feed.input()].bytes().subspan(start, FeedBytes(plan, feed, position));
      absl::StrAppend(feeds.mutable_data(), AsText(rows));
    }
  }
}

absl::StatusOr<std::map<std::string, float>> ProgramRun::Wait() {
  RETURN_IF_ERROR(series_->Wait());
  std::map<std::string, float> fetches;
  for (const auto& [host, response] : responses_) {
    for (const auto& fetch : response->fetches()) fetches[fetch.first] = fetch.second;
  }
  return fetches;
}

absl::Status ProgramRun::EndInto(Trace& trace) {
  series_->EndWithin({});
  for (const auto& [host, response] : responses_)
    RETURN_IF_ERROR(trace.Add(host, response->trace()));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<PhysicalMeshGroup>> PhysicalMeshGroup::Form(
    const proto::Plan& plan, WorkerProvider& provider, const WaitLimits& limits,
    const WorkerSettings& settings) {
  RETURN_IF_ERROR(CheckFeedSizes(plan));
  Attempt attempt = settings.attempt;
  if (attempt.job.empty()) attempt.job = RandomToken();
  ASSIGN_OR_RETURN(std::unique_ptr<WorkerLease> lease, provider.Acquire(plan, limits));
  ASSIGN_OR_RETURN(lease, HeldWorkers::Take(std::move(lease), plan, attempt, limits));
  std::unique_ptr<PhysicalMeshGroup> group(
      new PhysicalMeshGroup(plan, std::move(lease), limits, attempt));
  ASSIGN_OR_RETURN(const proto::ConnectRequest rendezvous, group->LoadPlan(settings));
  RETURN_IF_ERROR(ReportCutLinks(*group, rendezvous, group->Connect(rendezvous)));
  return group;
}

PhysicalMeshGroup::PhysicalMeshGroup(const proto::Plan& plan, std::unique_ptr<WorkerLease> lease,
                                     const WaitLimits& limits, const Attempt& attempt)
    : plan_(plan), limits_(limits), client_(std::move(lease), attempt) {
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  for (const MeshId id : IdRange<MeshId>(plan.meshes_size())) {
    const PhysicalMesh& mesh = meshes_.emplace_back(plan, id, places);
    for (int host : std::set(mesh.hosts().begin(), mesh.hosts().end())) {
      std::string& work = work_by_host_[host];
      absl::StrAppend(&work, work.empty() ? "" : " and ", mesh.DescribePart(host));
    }
  }
}

std::vector<int> PhysicalMeshGroup::DrainingHosts() const {
  std::vector<int> hosts;
  for (int host = 0; host < client_.hosts(); ++host) {
    if (client_.lease().IsDraining(host)) hosts.push_back(host);
  }
  return hosts;
}

std::unique_ptr<TaskSeries> PhysicalMeshGroup::NewSeries(std::string name,
                                                         const std::atomic<bool>* cancel) {
  const WaitLimits limits = {limits_.timeout_seconds, cancel != nullptr ? cancel : limits_.cancel};
  return std::make_unique<TaskSeries>(client_, std::move(name), limits);
}

absl::StatusOr<proto::ConnectRequest> PhysicalMeshGroup::LoadPlan(const WorkerSettings& settings) {
  proto::LoadPlanRequest request;
  request.set_plan(PlanAccess::Serialize(plan_));
  request.set_timeout_seconds(limits_.timeout_seconds);
  request.set_cores_are_shared(client_.lease().cores_are_shared());
  request.set_transport(static_cast<int>(settings.transport));
  // The first step and the latest then always fit.
  if (settings.is_traced) request.set_traced_spans(Trace::kMaxSpans / 2);
  request.set_traces_kernels(settings.is_traced && settings.traces_kernels);
  TaskSeries series(client_, "loading the plan", limits_);
  const std::vector<Endpoint> endpoints = client_.lease().endpoints();
  std::vector<const proto::LoadPlanResponse*> responses;
  for (int host = 0; host < client_.hosts(); ++host) {
    request.set_host(host);
    request.set_address(endpoints[host].address);
    const std::vector<int> cores = client_.lease().cores(host);
    request.mutable_cores()->Assign(cores.begin(), cores.end());
    const std::vector<int> gpus = client_.lease().gpus(host);
    request.mutable_gpus()->Assign(gpus.begin(), gpus.end());
    responses.push_back(&series.Send(host, kLoadPlan, request));
  }
  RETURN_IF_ERROR(series.Wait());
  proto::ConnectRequest rendezvous;
  for (int host = 0; host < client_.hosts(); ++host) {
    rendezvous.add_addresses(endpoints[host].address);
    rendezvous.add_network_addresses(responses[host]->network_address());
    const auto& keys = responses[host]->communicator_keys();
    rendezvous.mutable_communicator_keys()->insert(keys.begin(), keys.end());
    device_notes_.insert(responses[host]->notes().begin(), responses[host]->notes().end());
  }
  return rendezvous;
}

std::vector<std::string> PhysicalMeshGroup::notes() const {
  std::vector<std::string> notes = client_.lease().notes();
  notes.insert(notes.end(), device_notes_.begin(), device_notes_.end());
  return notes;
}

absl::Status PhysicalMeshGroup::Connect(const proto::ConnectRequest& request) {
  TaskSeries series(client_, "connecting the workers", limits_);
  for (int host = 0; host < client_.hosts(); ++host) {
    series.Send(host, kConnect, request);
  }
  return series.Wait();
}

ProgramRun PhysicalMeshGroup::StartProgram(const ProgramCall& call, const InputValues& values,
                                           std::string series_name,
                                           std::map<int, proto::RunProgramRequest> requests) {
  for (const PhysicalMesh& mesh : meshes_) mesh.AddFeeds(call.plan, call.program, values, requests);
  ProgramRun run;
  run.series_ = NewSeries(std::move(series_name));
  for (auto& [host, request] : requests) {
    request.set_program(call.program.name());
    request.set_number(call.number);
    request.set_sequence(next_sequence_);
    request.set_awaits_late_calls(true);
    run.responses_[host] = &run.series_->Send(host, work_by_host_[host], kRunProgram, request);
  }
  ++next_sequence_;
  return run;
}

absl::StatusOr<std::string> PhysicalMeshGroup::ResizeWorkspace(const std::vector<int64_t>& bytes) {
  proto::ResizeWorkspaceRequest request;
  request.mutable_bytes()->Assign(bytes.begin(), bytes.end());
  TaskSeries series(client_, "reserving memory for another shape", limits_);
  std::vector<const proto::ResizeWorkspaceResponse*> responses;
  for (const auto& [host, work] : work_by_host_) {
    responses.push_back(&series.Send(host, work, kResizeWorkspace, request));
  }
  RETURN_IF_ERROR(series.Wait());
  for (const proto::ResizeWorkspaceResponse* response : responses) {
    if (!response->refusal().empty()) return response->refusal();
  }
  return "";
}

absl::Status PhysicalMeshGroup::LoadPrograms(const proto::LoadProgramsRequest& request) {
  TaskSeries loading(client_, "loading the programs for another shape", limits_);
  std::vector<const proto::LoadPlanResponse*> responses;
  for (const auto& [host, work] : work_by_host_) {
    responses.push_back(&loading.Send(host, work, kLoadPrograms, request));
  }
  RETURN_IF_ERROR(loading.Wait());
  proto::ConnectProgramsRequest rendezvous;
  for (const proto::LoadPlanResponse* response : responses) {
    const auto& keys = response->communicator_keys();
    rendezvous.mutable_communicator_keys()->insert(keys.begin(), keys.end());
  }
  TaskSeries connecting(client_, "connecting the programs for another shape", limits_);
  for (const auto& [host, work] : work_by_host_) {
    connecting.Send(host, work, kConnectPrograms, rendezvous);
  }
  return connecting.Wait();
}

absl::StatusOr<Trace> PhysicalMeshGroup::BeginTrace() {
  constexpr int kReadings = 8;
  std::vector<ClockOffset> offsets(client_.hosts());
  for (int host = 0; host < client_.hosts(); ++host) {
    for (int reading = 0; reading < kReadings; ++reading) {
      TaskSeries series(client_, "comparing the clocks", limits_);
      const int64_t asked = ClockNanoseconds();
      const proto::Progress& answer = series.Send(host, kGetProgress, proto::Done());
      RETURN_IF_ERROR(series.Wait());
      offsets[host].AddReading(asked, answer.clock(), ClockNanoseconds());
    }
  }
  return Trace(plan_, std::move(offsets));
}

absl::Status PhysicalMeshGroup::CollectLatestStep(Trace& trace) {
  constexpr std::chrono::seconds kAnswerTime(2);
  TaskSeries series(client_, "collecting the trace", limits_);
  std::map<int, const proto::StepTrace*> parts;
  for (const auto& [host, work] : work_by_host_) {
    parts[host] = &series.Send(host, work, kGetTrace, proto::Done());
  }
  series.EndWithin(kAnswerTime);
  for (const auto& [host, part] : parts) RETURN_IF_ERROR(trace.Add(host, *part));
  return absl::OkStatus();
}

}  // namespace pipeshard
