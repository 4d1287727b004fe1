#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/cli/commands.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/local_workers.h"
#include "pipeshard/worker/serve.h"

namespace pipeshard::cli {
namespace {

// A worker holds nothing that outlives its job, so there is nothing to wait for.
[[noreturn]] void ExitWhenInputEnds() {
  char ignored = 0;
  ssize_t count = 0;
  do {
    count = read(STDIN_FILENO, &ignored, 1);
  } while (count > 0 || (count < 0 && errno == EINTR));
  _exit(0);
}

}  // namespace

absl::Status WorkerCommand(const std::string& listen) {
  // Blocked before any thread starts, so that only sigwait receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  if (std::getenv(kExitWithInputVariable) != nullptr) std::thread(ExitWhenInputEnds).detach();

  const std::string token(absl::NullSafeStringView(std::getenv(kTokenVariable)));
  ASSIGN_OR_RETURN(const auto worker, Worker::Start({.listen = listen, .token = token}));
  const std::string host = listen.substr(0, listen.rfind(':'));
  PrintOutcome(absl::StrCat(kListeningPrefix, host, ":", worker->port(), "\n"));
  int received = 0;
  sigwait(&stop_signals, &received);
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
