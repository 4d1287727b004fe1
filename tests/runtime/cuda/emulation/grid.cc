#include "tests/runtime/cuda/emulation/grid.h"

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/emulation/fiber.h"
#include "tests/runtime/cuda/standin/work.h"

namespace pipeshard::standin {
namespace {

constexpr unsigned kMostThreads = 1024;

// A fiber runs one thread after another until one of them has to wait, and then stays with that
// one. So a kernel with no barrier is a loop on one fiber.
class Scheduler {
 public:
  static Scheduler& OfThisThread() {
    static thread_local const auto scheduler = std::make_unique<Scheduler>();
    return *scheduler;
  }

  unsigned RunGrid(dim3 grid, dim3 block, const std::function<void()>& body) {
    gridDim = grid;
    blockDim = block;
    body_ = &body;
    count_ = block.x * block.y * block.z;
    for (unsigned i = 0; i < count_; ++i) {
      threads_[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    }
    const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
    const bool backwards = ++grids_ % 2 == 0;
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t number = backwards ? blocks - 1 - i : i;
      blockIdx = {static_cast<unsigned>(number % grid.x),
                  static_cast<unsigned>(number / grid.x % grid.y),
                  static_cast<unsigned>(number / grid.x / grid.y)};
      if (!RunBlock()) return Abandon();
    }
    return 0;
  }

  unsigned current() const { return current_; }

  void MeetInBlock(int line, void* brought, Completion complete) {
    brought_[current_] = brought;
    if (at_barrier_ == 0) barrier_line_ = line;
    // A thread at another barrier waits for ever.
    if (line == barrier_line_ && ++at_barrier_ == count_) {
      at_barrier_ = 0;
      if (complete != nullptr) complete(brought_.data(), count_);
      const Order order = NewOrder(count_);
      for (unsigned i = 0; i < count_; ++i) ready_[ready_count_++] = order[i];
    }
    Wait();
  }

  void MeetInWarp(unsigned mask, void* brought, Completion complete) {
    const unsigned first = current_ / kLanes * kLanes;
    const unsigned lanes = std::min(kLanes, count_ - first);
    mask &= ~0U >> (kLanes - lanes);
    brought_[current_] = brought;
    threads_[current_].mask = mask;
    unsigned& arrived = arrived_lanes_[current_ / kLanes];
    arrived |= mask & 1U << current_ % kLanes;
    if ((arrived & mask) == mask && ReleaseLanes(first, mask, complete)) arrived &= ~mask;
    Wait();
  }

 private:
  struct Thread {
    uint3 index = {};
    Fiber* fiber = nullptr;
    unsigned mask = 0;
  };

  // Up or down from some number, and around.
  struct Order {
    unsigned operator[](unsigned i) const {
      const unsigned turned = start + i < count ? start + i : start + i - count;
      return descends ? count - 1 - turned : turned;
    }

    unsigned count = 0;
    unsigned start = 0;
    bool descends = false;
  };

  Order NewOrder(unsigned count) {
    const auto bits = static_cast<unsigned>(random_() >> 8);
    return {count, bits / 2 % count, bits % 2 == 1};
  }

  bool RunBlock() {
    started_ = 0;
    finished_ = 0;
    order_ = NewOrder(count_);
    running_ = &host_;
    Yield();
    return finished_ == count_;
  }

  // The lanes of a meeting must all name the same lanes.
  bool ReleaseLanes(unsigned first, unsigned mask, Completion complete) {
    std::array<void*, kLanes> brought = {};
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if ((mask >> lane & 1) == 0) continue;
      if (threads_[first + lane].mask != mask) return false;
      brought[lane] = brought_[first + lane];
    }
    if (complete != nullptr) complete(brought.data(), kLanes);
    const Order order = NewOrder(kLanes);
    for (unsigned i = 0; i < kLanes; ++i) {
      if ((mask >> order[i] & 1) != 0) ready_[ready_count_++] = first + order[i];
    }
    return true;
  }

  unsigned Abandon() {
    idle_.clear();
    fibers_.clear();
    at_barrier_ = 0;
    arrived_lanes_ = {};
    return count_ - finished_;
  }

  static void RunThreads() {
    Scheduler& self = OfThisThread();
    while (true) {
      while (self.started_ < self.count_) {
        self.Enter(self.order_[self.started_++]);
        (*self.body_)();
        ++self.finished_;
      }
      self.idle_.push_back(self.running_);
      self.Yield();
    }
  }

  void Enter(unsigned thread) {
    current_ = thread;
    threadIdx = threads_[thread].index;
  }

  void Wait() {
    threads_[current_].fiber = running_;
    Yield();
  }

  void Yield() {
    Fiber* const previous = running_;
    running_ = NextFiber();
    if (running_ != previous) previous->SwitchTo(*running_);
  }

  // The threads that were released last go first, so one warp gets as far ahead as it can.
  Fiber* NextFiber() {
    if (ready_count_ > 0) {
      Enter(ready_[--ready_count_]);
      return threads_[current_].fiber;
    }
    if (started_ == count_) return &host_;
    if (idle_.empty()) return &fibers_.emplace_back(RunThreads);
    Fiber* const fiber = idle_.back();
    idle_.pop_back();
    return fiber;
  }

  Fiber host_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
  Fiber* running_ = nullptr;
  std::minstd_rand random_;
  uint64_t grids_ = 0;

  const std::function<void()>* body_ = nullptr;
  std::array<Thread, kMostThreads> threads_;
  unsigned count_ = 0;
  Order order_;
  unsigned started_ = 0;
  unsigned finished_ = 0;
  unsigned current_ = 0;
  std::array<unsigned, kMostThreads> ready_ = {};
  unsigned ready_count_ = 0;

  std::array<void*, kMostThreads> brought_ = {};
  unsigned at_barrier_ = 0;
  int barrier_line_ = 0;
  std::array<unsigned, kMostThreads / kLanes> arrived_lanes_ = {};
};

bool IsWithin(dim3 size, dim3 limit) {
  return std::min({size.x, size.y, size.z}) > 0 && size.x <= limit.x && size.y <= limit.y &&
         size.z <= limit.z;
}

}  // namespace

unsigned RunGrid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  return Scheduler::OfThisThread().RunGrid(grid, block, thread);
}

cudaError_t EnqueueGrid(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread) {
  if (!IsWithin(grid, {0x7fffffff, 65535, 65535}) ||
      !IsWithin(block, {kMostThreads, kMostThreads, 64}) ||
      block.x * block.y * block.z > kMostThreads) {
    return cudaErrorInvalidConfiguration;
  }
  return Enqueue(stream, "a kernel", {}, [grid, block, body = std::move(thread)] {
    if (const unsigned stuck = RunGrid(grid, block, body)) {
      Violation(
          absl::StrCat(stuck, " threads of a block wait at a barrier that others never reach"));
    }
  });
}

unsigned ThreadNumber() { return Scheduler::OfThisThread().current(); }

void MeetInBlock(int line, void* brought, Completion complete) {
  Scheduler::OfThisThread().MeetInBlock(line, brought, complete);
}

void MeetInWarp(unsigned mask, void* brought, Completion complete) {
  Scheduler::OfThisThread().MeetInWarp(mask, brought, complete);
}

}  // namespace pipeshard::standin
