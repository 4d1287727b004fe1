#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Which attempt of which job may use a worker's devices. Thread-safe.
class DeviceLease {
 public:
  struct Hooks {
    // Ends the calls of the loaded job with that error, and frees its memory.
    std::function<void(const absl::Status&)> end_job;
    std::function<void(const std::string&)> log;
  };
  struct Call {
    Attempt attempt;
    std::string series;
    std::string method;
  };

  // Unless a lease `is_required`, any call is served while nobody holds one.
  DeviceLease(bool is_required, Hooks hooks);

  // Takes the lease, and holds it until the caller `is_gone` or a later attempt of its job takes
  // over. `send` gets the grant, and then word of a drain. When this returns, the job is freed.
  absl::Status Hold(const Attempt& attempt, const std::string& description,
                    absl::FunctionRef<bool()> is_gone,
                    absl::FunctionRef<void(const proto::LeaseEvent&)> send);

  // Runs `serve` if the call is the holder's. The lease passes on only after it has returned.
  absl::Status Serve(Call call, absl::FunctionRef<absl::Status()> serve);

  // Of a call that did not get as far as the lease. Like every line, it is not repeated.
  void LogRefusal(const std::string& line);

  // Refuses new leases, and tells the holder.
  void Drain();
  bool is_held() const;
  bool IsHeldByOtherThan(const Attempt& attempt) const;
  // Fills in the job, the count of jobs and whether it drains.
  void Describe(proto::WorkerStatus& status) const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Holder {
    Attempt attempt;
    std::string description;
    int64_t since = 0;
    absl::Status end;  // Why it has to leave, once it has.
  };
  struct OpenCall {
    Call call;
    int64_t since = 0;
  };

  // These need the mutex, and some let go of it for a while.
  absl::Status Take(Lock& lock, const Attempt& attempt, absl::FunctionRef<bool()> is_gone);
  absl::Status Release(Lock& lock);
  absl::Status CheckHolds(const Attempt& attempt) const;
  absl::Status CheckNotReplaced(const Attempt& attempt) const;
  absl::Status HeldByAnother() const;
  void Log(Lock& lock, const std::string& line);

  const bool is_required_;
  const Hooks hooks_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Holder> holder_;
  Attempt latest_;  // To have held the lease.
  std::list<OpenCall> open_calls_;
  bool is_draining_ = false;
  int64_t jobs_served_ = 0;
  std::string last_line_;
};

}  // namespace pipeshard
