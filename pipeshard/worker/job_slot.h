#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "pipeshard/worker/host_job.h"

namespace pipeshard {

// The one job of a worker. Thread-safe.
class JobSlot {
 public:
  // Ends the present job and frees its memory, and then loads the new one. A bad request leaves the
  // present job alone. The job calls its peers as `caller`.
  absl::Status Load(const proto::LoadPlanRequest& request, const Caller& caller, GrpcServer& server,
                    proto::LoadPlanResponse& response);

  // The job lives until `use` returns. Only the attempt that loaded it may use it.
  absl::Status With(const Attempt& attempt, absl::FunctionRef<absl::Status(HostJob&)> use);

  // Ends the job, if there is one, and gives its memory back to the system.
  void End(const absl::Status& reason);
  // Ends the job, and refuses every later one.
  void Close();

 private:
  void EndJob(const absl::Status& reason);

  std::mutex loading_;  // Held throughout Load and Close.
  bool closed_ = false;

  std::mutex mutex_;
  std::condition_variable unused_;
  std::unique_ptr<HostJob> job_;
  int users_ = 0;
};

}  // namespace pipeshard
