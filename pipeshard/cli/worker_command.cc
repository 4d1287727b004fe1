#include "pipeshard/cli/worker_command.h"

#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>

#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/rpc/version.h"
#include "pipeshard/worker/network_interface.h"
#include "pipeshard/worker/serve.h"

namespace pipeshard::cli {
namespace {

// One line on standard error, after the time in UTC. Any thread may call it.
void LogEvent(const std::string& event) {
  timespec now = {};
  clock_gettime(CLOCK_REALTIME, &now);
  tm parts = {};
  std::array<char, sizeof("2000-01-01T00:00:00")> time = {};
  std::strftime(time.data(), time.size(), "%FT%T", gmtime_r(&now.tv_sec, &parts));
  std::fprintf(stderr, "%s.%03ldZ %s\n", time.data(), now.tv_nsec / 1'000'000, event.c_str());
}

// Call it before any thread starts, so that only sigwait receives them.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::StatusOr<WorkerOptions> ReadDaemonFlags(const DaemonFlags& flags) {
  WorkerOptions options = {.listen = flags.listen.empty() ? ":7117" : flags.listen,
                           .folders = flags.folders,
                           .cpu_devices = flags.cpu_devices};
  ASSIGN_OR_RETURN(options.secrets, LoadSecrets(flags.credentials));
  ASSIGN_OR_RETURN(options.secrets, CompleteWorkerSecrets(options.secrets));
  std::string host = "127.0.0.1";
  if (!flags.interface.empty()) {
    ASSIGN_OR_RETURN(host, UseInterface(flags.interface));
  }
  if (options.listen.rfind(':') == 0) options.listen.insert(0, host);
  UseInterfaceOf(options.listen.substr(0, options.listen.rfind(':')));
  return options;
}

// Returns the worker's address.
std::string AnnounceWorker(const Worker& worker, const std::string& listen) {
  std::string address = absl::StrCat(listen.substr(0, listen.rfind(':')), ":", worker.port());
  PrintOutcome(absl::StrCat(kListeningPrefix, address, "\n"));
  return address;
}

absl::Status ServeAttached(WorkerOptions options, const sigset_t& stop_signals) {
  std::thread(ExitWhenInputEnds).detach();
  options.is_attached = true;
  ASSIGN_OR_RETURN(const auto worker, Worker::Start(options));
  AnnounceWorker(*worker, options.listen);
  // The launcher reads no more, and a library's log, such as NCCL's, would fill the pipe.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  // A scheduler signals the launcher and its workers at once, and the launcher needs them to save.
  int received = 0;
  while (sigwait(&stop_signals, &received) == 0 && received != SIGINT) worker->Drain();
  return absl::OkStatus();
}

// Returns how the drain ended.
std::string DrainDaemon(Worker& worker, double seconds, const sigset_t& stop_signals) {
  constexpr timespec kLook = {.tv_nsec = 50'000'000};
  // `timeout` sends one request twice: to the process, and to its group.
  constexpr double kEchoSeconds = 0.2;
  worker.Drain();
  if (!worker.is_leased()) return "it has no job";
  LogEvent(absl::StrCat("draining: the job has ", seconds, " s to save and leave"));
  for (const Stopwatch waiting; worker.is_leased();) {
    if (waiting.seconds() > seconds) return "the job has not left in time";
    if (sigtimedwait(&stop_signals, nullptr, &kLook) > 0 && waiting.seconds() > kEchoSeconds) {
      return "a second signal ends the drain";
    }
  }
  return "the job has left";
}

// A device or a file system that hangs must not keep the process.
void LimitTeardown() {
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(5));
    LogEvent("stopped without waiting for work that is stuck");
    _exit(0);
  }).detach();
}

absl::Status ServeAsDaemon(WorkerOptions options, double drain_seconds,
                           const sigset_t& stop_signals) {
  // Only the first arena can give all of its free memory back, so others would each keep megabytes
  // of earlier jobs. Devices allocate nothing in a step, so they do not contend for it.
  mallopt(M_ARENA_MAX, 1);
  options.log = LogEvent;
  ASSIGN_OR_RETURN(const auto worker, Worker::Start(options));
  const std::string address = AnnounceWorker(*worker, options.listen);
  const Secrets& secrets = options.secrets;
  LogEvent(absl::StrCat("pipeshard ", ReleaseVersion(), " serves at ", address, " with ",
                        Plural(UsableCores(), "core"), ", ", secrets.token.empty() ? "no" : "a",
                        " token and ", secrets.uses_tls() ? "mutual" : "no", " TLS"));
  int received = 0;
  sigwait(&stop_signals, &received);
  LogEvent("stopping: " + DrainDaemon(*worker, drain_seconds, stop_signals));
  LimitTeardown();
  return absl::OkStatus();
}

}  // namespace

absl::Status WorkerCommand(const DaemonFlags& flags) {
  const sigset_t stop_signals = BlockStopSignals();
  ASSIGN_OR_RETURN(const WorkerOptions options, ReadDaemonFlags(flags));
  if (std::getenv(kExitWithInputVariable) != nullptr) return ServeAttached(options, stop_signals);
  return ServeAsDaemon(options, flags.drain_seconds, stop_signals);
}

}  // namespace pipeshard::cli
