#include "pipeshard/cli/common/interrupt.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <string_view>

namespace pipeshard::cli {
namespace {

constexpr std::string_view kDeferral =
    "\nInterrupted: saving the progress once the open steps end. Interrupt again to end at once.\n";

// `timeout` sends one request twice: to the process, and to its group.
constexpr std::chrono::milliseconds kEcho(100);

using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> echoes_until = Clock::time_point::max();
std::atomic<bool> cancels = false;
std::atomic<bool> is_deferred = false;
std::atomic<int> caught_signal = 0;

void EndBy(int number) {
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void OnSignal(int number) {
  if (caught_signal.exchange(number) != 0) {
    if (Clock::now() > echoes_until.load()) EndBy(number);
    return;
  }
  echoes_until = Clock::now() + kEcho;
  if (!is_deferred) {
    cancels = true;
    return;
  }
  const int earlier_error = errno;
  [[maybe_unused]] const ssize_t count = write(STDERR_FILENO, kDeferral.data(), kDeferral.size());
  errno = earlier_error;
}

}  // namespace

const std::atomic<bool>& CatchInterrupts() {
  for (int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = OnSignal;
    action.sa_flags = 0;
    sigaction(number, &action, nullptr);
  }
  return cancels;
}

void DeferInterrupts(bool defers) { is_deferred = defers; }

bool IsInterrupted() { return caught_signal != 0; }

void EndIfInterrupted() {
  if (IsInterrupted()) EndBy(caught_signal);
}

}  // namespace pipeshard::cli
