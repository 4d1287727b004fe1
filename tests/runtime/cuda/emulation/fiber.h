#pragma once

#include <ucontext.h>

#include <cstddef>
#include <memory>

namespace pipeshard::standin {

// A stack and a place to go on from. Only the first switch to a fiber makes a system call.
class Fiber {
 public:
  // Stands for the thread's own stack.
  Fiber() = default;
  // `entry` must never return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // For the running fiber. It returns when another switches back.
  void SwitchTo(Fiber& next);

 private:
  [[noreturn]] void Resume();

  void* place_[5] = {};
  void* stack_ = nullptr;
  bool has_run_ = true;
  std::unique_ptr<ucontext_t> start_;
};

}  // namespace pipeshard::standin
