#include "pipeshard/worker/job_slot.h"

#include <malloc.h>

#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/worker/descriptor_limit.h"

namespace pipeshard {
namespace {

absl::Status Stopping() { return absl::UnavailableError("the worker is stopping"); }

absl::StatusOr<NetworkOptions> ReadNetworkOptions(const proto::LoadPlanRequest& request,
                                                  const Caller& caller, GrpcServer& server) {
  if (request.transport() < 0 || request.transport() > static_cast<int>(TransportKind::kGrpc)) {
    return InvalidArgument("this worker has no transport number ", request.transport());
  }
  if (request.address().empty()) return InvalidArgument("the request lacks this worker's address");
  return NetworkOptions{.kind = static_cast<TransportKind>(request.transport()),
                        .host = request.host(),
                        .address = request.address(),
                        .server = &server,
                        .caller = caller};
}

// Without a word from the launcher, the devices keep to cores if they fill this worker's.
std::vector<int> CoresToKeep(const proto::LoadPlanRequest& request) {
  if (request.cores_are_shared()) return {};
  if (!request.cores().empty()) return {request.cores().begin(), request.cores().end()};
  std::vector<int> all(AllowedCores());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace

absl::Status JobSlot::Load(const proto::LoadPlanRequest& request, const Caller& caller,
                           GrpcServer& server, proto::LoadPlanResponse& response) {
  ASSIGN_OR_RETURN(Plan plan, PlanAccess::Parse(request.plan()));
  ExecutorOptions options = {.host = request.host(),
                             .timeout_seconds = request.timeout_seconds(),
                             .traced_spans = request.traced_spans(),
                             .traces_kernels = request.traces_kernels(),
                             .cores = CoresToKeep(request)};
  RETURN_IF_ERROR(CheckExecutorOptions(plan, options));
  const auto& devices = PlanAccess::Message(plan).devices_per_host();
  RETURN_IF_ERROR(ReserveDescriptors(devices.size(), devices[request.host()]));
  ASSIGN_OR_RETURN(const NetworkOptions network, ReadNetworkOptions(request, caller, server));

  const std::lock_guard loading(loading_);
  if (closed_) return Stopping();
  EndJob(absl::AbortedError("the worker has been given another plan"));
  ASSIGN_OR_RETURN(auto job,
                   HostJob::Load(std::move(plan), std::move(options), request.cores_are_shared(),
                                 {request.gpus().begin(), request.gpus().end()}, network));
  response.set_network_address(job->network_address());
  job->DescribeLoaded(response);
  const std::lock_guard lock(mutex_);
  job_ = std::move(job);
  return absl::OkStatus();
}

absl::Status JobSlot::With(const Attempt& attempt, absl::FunctionRef<absl::Status(HostJob&)> use) {
  std::unique_lock lock(mutex_);
  if (job_ == nullptr) return absl::FailedPreconditionError("the worker has no plan loaded");
  RETURN_IF_ERROR(CheckAttempt(attempt, job_->attempt()));
  HostJob& job = *job_;
  ++users_;
  lock.unlock();
  const absl::Cleanup leave = [&] {
    lock.lock();
    if (--users_ == 0) unused_.notify_all();
  };
  return use(job);
}

void JobSlot::End(const absl::Status& reason) {
  const std::lock_guard loading(loading_);
  EndJob(reason);
  malloc_trim(0);
}

void JobSlot::Close() {
  const std::lock_guard loading(loading_);
  closed_ = true;
  EndJob(Stopping());
}

void JobSlot::EndJob(const absl::Status& reason) {
  std::unique_lock lock(mutex_);
  const std::unique_ptr<HostJob> job = std::move(job_);
  if (job == nullptr) return;
  job->Abort(reason);
  unused_.wait(lock, [&] { return users_ == 0; });
  lock.unlock();  // Freeing the job takes a while, and calls should be answered meanwhile.
}

}  // namespace pipeshard
