#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/cli/commands.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/local_workers.h"
#include "pipeshard/worker/serve.h"

namespace pipeshard::cli {

absl::Status WorkerCommand(const std::string& listen) {
  // Blocked before any thread starts, so that only sigwait receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  const bool has_launcher = std::getenv(kExitWithInputVariable) != nullptr;
  if (has_launcher) std::thread(ExitWhenInputEnds).detach();

  const std::string token(absl::NullSafeStringView(std::getenv(kTokenVariable)));
  ASSIGN_OR_RETURN(const auto worker, Worker::Start({.listen = listen, .secrets = {token}}));
  const std::string host = listen.substr(0, listen.rfind(':'));
  PrintOutcome(absl::StrCat(kListeningPrefix, host, ":", worker->port(), "\n"));
  // The launcher reads no more, and a library's log, such as NCCL's, would fill the pipe.
  if (has_launcher) dup2(STDERR_FILENO, STDOUT_FILENO);
  int received = 0;
  sigwait(&stop_signals, &received);
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
