#include "pipeshard/launcher/providers/worker_keeper.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/process/child_process.h"
#include "pipeshard/launcher/process/watched_process.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/rpc/authority.h"

namespace pipeshard {
namespace {

constexpr const char* kOrdersVersion = "pipeshard-orders-2";
constexpr int kSilenceSeconds = 15;

// Standard input. Time in suspension, as by Slurm, does not count as silence.
class LauncherInput {
 public:
  // Waits a moment for a byte. It is kCancelled at the end of the input.
  absl::StatusOr<std::optional<char>> Next() {
    pollfd watched = {.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&watched, 1, static_cast<int>(kWatchInterval.count())) <= 0) {
      if (!silence_.HasStalled(bytes_read_)) return std::optional<char>();
      return absl::DeadlineExceededError(
          absl::StrCat("its launcher was silent for ", kSilenceSeconds, " s"));
    }
    ++bytes_read_;
    char next = 0;
    if (read(STDIN_FILENO, &next, 1) == 1) return std::optional(next);
    return absl::CancelledError("the input has ended");
  }

  // It passes over the empty lines that are signs of life.
  absl::StatusOr<std::string> ReadLine() {
    std::string line;
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<char> next, Next());
      if (next == '\n' && !line.empty()) return line;
      if (next && next != '\n') line += *next;
    }
  }

 private:
  StallDetector silence_{kSilenceSeconds};
  int64_t bytes_read_ = 0;
};

void Report(const char* key, absl::string_view value) {
  std::fputs(absl::StrCat(kReportMark, key, " ", value, "\n").c_str(), stdout);
  std::fflush(stdout);
}

absl::StatusOr<KeeperOrders> DecodeOrders(const std::string& line) {
  constexpr int kFixedFields = 5;
  const std::vector<std::string> fields = SplitFields(line);
  if (fields.size() < kFixedFields || fields[0] != kOrdersVersion) {
    return InvalidArgument("the launcher's orders are not in this program's format; install the ",
                           "same version on every host");
  }
  return KeeperOrders{
      fields[1], fields[2], fields[3], fields[4], {fields.begin() + kFixedFields, fields.end()}};
}

absl::StatusOr<Secrets> ObtainSecrets(const KeeperOrders& orders, LauncherInput& input) {
  Secrets secrets = {.token_digest = orders.token_digest};
  if (orders.authority.empty()) return secrets;
  ASSIGN_OR_RETURN(const KeyPair pair, KeyPair::Generate());
  Report(kPublicKeyReport, JoinFields({pair.public_key}));
  ASSIGN_OR_RETURN(const std::string line, At("no certificate came", input.ReadLine()));
  const std::vector<std::string> fields = SplitFields(line);
  if (fields.size() != 1) return InvalidArgument("the launcher sent a malformed certificate");
  secrets.authority = orders.authority;
  secrets.certificate = fields[0];
  secrets.key = pair.private_key;
  secrets.is_automatic = true;
  return secrets;
}

absl::StatusOr<std::string> ListenFlag(const KeeperOrders& orders) {
  if (!orders.interface.empty()) return "--listen=:0";
  std::string ip = orders.ip;
  if (ip.empty()) {
    // "CLIENT PORT SERVER PORT"
    const std::vector<std::string> ends =
        absl::StrSplit(absl::NullSafeStringView(std::getenv("SSH_CONNECTION")), ' ');
    if (ends.size() != 4) {
      return InvalidArgument("$SSH_CONNECTION does not give this host's address; use --interface");
    }
    ip = ends[2];
  }
  return absl::StrCat("--listen=", absl::StrContains(ip, ':') ? "[" + ip + "]" : ip, ":0");
}

absl::StatusOr<std::unique_ptr<ChildProcess>> StartKeptWorker(const std::string& program,
                                                              const KeeperOrders& orders,
                                                              const Secrets& secrets) {
  ASSIGN_OR_RETURN(const std::string listen, ListenFlag(orders));
  std::vector<std::string> command = {program, "worker", listen};
  if (!orders.interface.empty()) command.push_back("--interface=" + orders.interface);
  command.insert(command.end(), orders.flags.begin(), orders.flags.end());
  std::map<std::string, std::string> variables = VariablesOf(secrets);
  variables[kExitWithInputVariable] = "1";
  return ChildProcess::Start(std::move(command), variables);
}

// Says how the worker ends, unless that is for the end of the input.
std::optional<std::string> KeepUntilEnd(const ChildProcess& worker, LauncherInput& input,
                                        const sigset_t& signals) {
  const timespec no_wait = {};
  while (true) {
    const absl::Status heard = input.Next().status();
    // Slurm may signal only the process that it started.
    if (const int number = sigtimedwait(&signals, nullptr, &no_wait); number > 0) {
      Report(kSignalledReport, absl::StrCat(number));
      kill(worker.id(), SIGTERM);
    }
    const std::optional<WorkerFault> fault = worker.FindFault();
    if (fault && fault->has_ended) return fault->description;
    if (absl::IsCancelled(heard)) return std::nullopt;
    if (!heard.ok()) return absl::StrCat("was ended, since ", heard.message());
  }
}

}  // namespace

std::string EncodeOrders(const KeeperOrders& orders) {
  std::vector<std::string> fields = {kOrdersVersion, orders.token_digest, orders.authority,
                                     orders.ip, orders.interface};
  fields.insert(fields.end(), orders.flags.begin(), orders.flags.end());
  return JoinFields(fields);
}

absl::Status KeepWorker(const std::string& program) {
  constexpr double kStartSeconds = 300;
  // The worker inherits the mask, so an early signal waits for it too.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  LauncherInput input;
  ASSIGN_OR_RETURN(const std::string line, At("no orders came", input.ReadLine()));
  ASSIGN_OR_RETURN(const KeeperOrders orders, DecodeOrders(line));
  ASSIGN_OR_RETURN(const Secrets secrets, ObtainSecrets(orders, input));
  ASSIGN_OR_RETURN(const auto worker, StartKeptWorker(program, orders, secrets));
  const absl::StatusOr<std::string> address =
      ReadListeningAddress(*worker, program, {kStartSeconds});
  RETURN_IF_ERROR(At("the worker", address.status()));
  Report(kListeningReport, *address);
  if (const auto end = KeepUntilEnd(*worker, input, signals)) Report(kEndedReport, *end);
  return absl::OkStatus();
}

}  // namespace pipeshard
