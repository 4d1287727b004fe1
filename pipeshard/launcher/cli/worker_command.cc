#include <pthread.h>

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
