#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeshard {

// Threads that sleep until their owner gives them all one piece of work.
class ThreadTeam {
 public:
  static absl::StatusOr<std::unique_ptr<ThreadTeam>> Create(int size);
  // Lets the work in progress finish.
  ~ThreadTeam();

  // Calls work(i) on thread i. The work before must have finished.
  void Start(std::function<void(int)> work);
  void Wait();
  // Whether the work finished in that time.
  bool WaitFor(std::chrono::nanoseconds time);

 private:
  ThreadTeam() = default;
  void Serve(int index);

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  std::function<void(int)> work_;
  int64_t round_ = 0;
  size_t busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace pipeshard
