#include "tests/runtime/cuda/emulation/fiber.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

namespace pipeshard::standin {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

[[noreturn]] void Fail() {
  std::perror("a fiber for an emulated CUDA thread cannot start");
  std::abort();
}

}  // namespace

Fiber::Fiber(void (*entry)()) : has_run_(false), start_(std::make_unique<ucontext_t>()) {
  stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack_ == MAP_FAILED || mprotect(stack_, kGuardBytes, PROT_NONE) != 0 ||
      getcontext(start_.get()) != 0) {
    Fail();
  }
  // Stacks that all began at a page's end would compete for the same few cache lines.
  static thread_local size_t made = 0;
  start_->uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes - made++ * 448 % 4096};
  makecontext(start_.get(), entry, 0);
}

Fiber::~Fiber() {
  if (stack_ != nullptr) munmap(stack_, kStackBytes);
}

// The compiler's own jumps save no signal mask, and allow a change of stack. The two must be in
// different functions.
[[gnu::noinline]] void Fiber::SwitchTo(Fiber& next) {
  if (__builtin_setjmp(place_) == 0) next.Resume();
}

[[gnu::noinline]] void Fiber::Resume() {
  if (has_run_) __builtin_longjmp(place_, 1);
  has_run_ = true;
  setcontext(start_.get());
  Fail();
}

}  // namespace pipeshard::standin
