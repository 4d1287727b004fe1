#include "pipeshard/launcher/process/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"

namespace pipeshard {
namespace {

std::vector<std::string> Environment(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!variables.contains(name)) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

// Returns an error number, or 0.
int Spawn(pid_t& id, std::vector<std::string>& arguments, std::vector<std::string> environment,
          const Descriptor& input, const Descriptor& output, bool merges_errors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  if (merges_errors) posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&id, arguments[0].c_str(), &actions, &attributes,
                                 Pointers(arguments).data(), Pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

absl::StatusOr<Pipe> OpenPipe() {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    return absl::ResourceExhaustedError(ErrnoMessage("cannot open a pipe to a worker"));
  }
  return Pipe{Descriptor(ends[0]), Descriptor(ends[1])};
}

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(
    std::vector<std::string> arguments, const std::map<std::string, std::string>& variables) {
  ASSIGN_OR_RETURN(Pipe input, OpenPipe());
  ASSIGN_OR_RETURN(Pipe output, OpenPipe());
  pid_t id = 0;
  errno = Spawn(id, arguments, Environment(variables), input.reader, output.writer,
                /*merges_errors=*/false);
  if (errno != 0) return absl::UnavailableError(ErrnoMessage("cannot start " + arguments[0]));
  return std::unique_ptr<ChildProcess>(
      new ChildProcess(id, std::move(input.writer), std::move(output.reader)));
}

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::StartOn(
    std::vector<std::string> arguments, const Descriptor& input, const Descriptor& output) {
  pid_t id = 0;
  errno = Spawn(id, arguments, Environment({}), input, output, /*merges_errors=*/true);
  if (errno != 0) return absl::UnavailableError(ErrnoMessage("cannot start " + arguments[0]));
  return std::unique_ptr<ChildProcess>(new ChildProcess(id, Descriptor(), Descriptor()));
}

ChildProcess::~ChildProcess() {
  Kill();
  while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void ChildProcess::Kill() const {
  const std::optional<WorkerFault> fault = FindFault();
  if (!fault || !fault->has_ended) kill(id_, SIGKILL);
}

absl::StatusOr<std::string> ChildProcess::ReadLine(const WaitLimits& limits,
                                                   const std::function<absl::Status()>& check) {
  constexpr int kPollMilliseconds = 20;
  constexpr int kSuspendedPolls = 5000 / kPollMilliseconds;  // As long as a worker may be silent.
  const Stopwatch waiting;
  int suspended_polls = 0;
  std::string line;
  pollfd watched = {.fd = output_.get(), .events = POLLIN};
  while (waiting.seconds() < limits.timeout_seconds) {
    if (limits.cancelled()) return absl::CancelledError("interrupted");
    if (poll(&watched, 1, kPollMilliseconds) > 0) {
      char next = 0;
      if (read(watched.fd, &next, 1) != 1) {
        watched.fd = -1;  // The output has ended. From now on, poll only sleeps.
      } else if (next == '\n') {
        return line;
      } else {
        line += next;
      }
      continue;
    }
    const std::optional<WorkerFault> fault = FindFault();
    suspended_polls = fault ? suspended_polls + 1 : 0;
    if (fault && (fault->has_ended || suspended_polls > kSuspendedPolls)) {
      return absl::UnavailableError("it " + fault->description);
    }
    if (check) RETURN_IF_ERROR(check());
  }
  return absl::DeadlineExceededError(
      absl::StrCat("it was silent for ", limits.timeout_seconds, " s"));
}

std::optional<WorkerFault> ChildProcess::FindFault() const {
  siginfo_t info = {};
  if (waitid(P_PID, id_, &info, WEXITED | WSTOPPED | WNOHANG | WNOWAIT) != 0) {
    return WorkerFault{true, "has ended"};  // A program that ignores SIGCHLD is not told how.
  }
  if (info.si_pid == 0) return std::nullopt;
  const int number = info.si_status;
  if (info.si_code == CLD_EXITED) {
    return WorkerFault{true, absl::StrCat("exited with status ", number)};
  }
  const std::string signal = absl::StrCat("signal ", number, " (", strsignal(number), ")");
  if (info.si_code == CLD_STOPPED) return WorkerFault{false, "was suspended by " + signal};
  return WorkerFault{true, absl::StrCat("was ended by ", signal,
                                        number == SIGKILL ? ", perhaps for lack of memory" : "")};
}

}  // namespace pipeshard
