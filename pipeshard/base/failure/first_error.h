#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"

namespace pipeshard {

// Why some work has failed. Whatever notices a failure reports it here, and does nothing else. The
// first error stays and starts the clean-up; later ones are its consequences, and are dropped.
// Thread-safe, and only a report of an error takes a lock.
class FirstError {
 public:
  // Calls its function exactly once if there is an error during its life, or was one before. That
  // is on the thread of the first report, so the function must not block. It may report errors. The
  // destructor waits for a call in progress.
  class CleanUp {
   public:
    CleanUp(const FirstError& error, std::function<void()> function)
        : callback_(error.clean_ups_.get_token(), std::move(function)) {}

   private:
    std::stop_callback<std::function<void()>> callback_;
  };

  // Does nothing with OK.
  void Report(const absl::Status& outcome);
  // Reports, and returns status().
  absl::Status Conclude(const absl::Status& outcome);

  bool is_set() const { return is_set_; }
  // OK until the first report, and never changing after it.
  absl::Status status() const { return is_set() ? error_ : absl::OkStatus(); }

 private:
  std::mutex reporting_;
  absl::Status error_;  // Written once, before `is_set_`.
  std::atomic<bool> is_set_ = false;
  std::stop_source clean_ups_;
};

}  // namespace pipeshard
