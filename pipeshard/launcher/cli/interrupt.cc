#include "pipeshard/launcher/cli/interrupt.h"

#include <csignal>

namespace pipeshard::cli {
namespace {

std::atomic<bool> interrupted = false;
std::atomic<int> caught_signal = 0;

void OnSignal(int number) {
  caught_signal = number;
  interrupted = true;
}

}  // namespace

const std::atomic<bool>& CatchInterrupts() {
  for (int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = OnSignal;
    action.sa_flags = SA_RESETHAND;
    sigaction(number, &action, nullptr);
  }
  return interrupted;
}

void EndIfInterrupted() {
  if (interrupted) std::raise(caught_signal);
}

}  // namespace pipeshard::cli
