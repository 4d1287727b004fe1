#include "pipeshard/launcher/process/watched_process.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard {
namespace {

constexpr size_t kQuotedLines = 8;
constexpr size_t kMostKeptLines = 100'000;
constexpr size_t kLongestLine = 1 << 16;

void RelayLine(const std::string& prefix, const std::string& line) {
  std::fputs(absl::StrCat(prefix, explain::Printable(line), "\n").c_str(), stderr);
}

}  // namespace

absl::StatusOr<std::unique_ptr<WatchedProcess>> WatchedProcess::Start(
    std::vector<std::string> command, Options options) {
  ASSIGN_OR_RETURN(Pipe input, OpenPipe());
  ASSIGN_OR_RETURN(Pipe output, OpenPipe());
  fcntl(input.writer.get(), F_SETFL, O_NONBLOCK);
  ASSIGN_OR_RETURN(auto child,
                   ChildProcess::StartOn(std::move(command), input.reader, output.writer));
  return std::unique_ptr<WatchedProcess>(new WatchedProcess(
      std::move(child), std::move(input), std::move(output.reader), std::move(options)));
}

WatchedProcess::WatchedProcess(std::unique_ptr<ChildProcess> child, Pipe input, Descriptor output,
                               Options options)
    : child_(std::move(child)),
      options_(std::move(options)),
      input_(std::move(input)),
      output_(std::move(output)),
      unsent_(options_.first_line),
      thread_(&WatchedProcess::Watch, this) {}

void WatchedProcess::End() {
  BeginEnding();
  if (thread_.joinable()) thread_.join();
}

// The child shares the reading end's flags, so they outlast this process.
void WatchedProcess::TerminateWithInput(bool is_on) {
  const int reader = input_.reader.get();
  fcntl(reader, F_SETOWN, child_->id());
  fcntl(reader, F_SETSIG, SIGTERM);
  fcntl(reader, F_SETFL, is_on ? O_ASYNC : 0);
}

void WatchedProcess::Watch() {
  constexpr double kSecondsToTerminate = 3;
  WriteInput();
  for (Stopwatch beat; !is_ending_ && !has_ended_; has_ended_ = !ReadOutput()) {
    if (beat.seconds() < 1) continue;
    beat.Restart();
    WriteInput();
  }
  {
    const std::lock_guard lock(mutex_);
    input_.writer = Descriptor();
  }
  const Stopwatch ending;
  for (const auto& [seconds, signal] :
       {std::pair(kSecondsToTerminate, SIGTERM), std::pair(options_.seconds_to_end, SIGKILL)}) {
    while (!has_ended_ && ending.seconds() < seconds) has_ended_ = !ReadOutput();
    if (!has_ended_) kill(-child_->id(), signal);
  }
}

void WatchedProcess::WriteInput() {
  if (options_.first_line.empty()) return;
  SendLine("");
}

void WatchedProcess::SendLine(const std::string& line) {
  const std::lock_guard lock(mutex_);
  absl::StrAppend(&unsent_, line, "\n");
  const ssize_t count = write(input_.writer.get(), unsent_.data(), unsent_.size());
  if (count > 0) unsent_.erase(0, count);
}

// Waits a moment for output. Returns whether the command still runs. The end of the output does not
// tell: ssh may hand it to a shared connection, which lives on.
bool WatchedProcess::ReadOutput() {
  constexpr int kPollMilliseconds = 20;
  const std::optional<WorkerFault> fault = child_->FindFault();
  const bool is_done = fault && fault->has_ended && !(options_.detaches && output_.valid());
  pollfd watched = {.fd = output_.get(), .events = POLLIN};
  if (poll(&watched, 1, is_done ? 0 : kPollMilliseconds) <= 0) {
    if (is_done) TakeLine(std::exchange(partial_line_, {}));
    return !is_done;
  }
  std::array<char, 4096> bytes = {};
  const ssize_t count = read(output_.get(), bytes.data(), bytes.size());
  if (count <= 0) output_ = Descriptor();
  for (ssize_t i = 0; i < count; ++i) {
    partial_line_ += bytes[i];
    if (bytes[i] == '\n' || partial_line_.size() == kLongestLine) {
      TakeLine(std::exchange(partial_line_, {}));
    }
  }
  return true;
}

void WatchedProcess::TakeLine(std::string line) {
  absl::StripTrailingAsciiWhitespace(&line);
  std::unique_lock lock(mutex_);
  // A login script may have left its last line open.
  if (const size_t mark = line.find(kReportMark); mark != std::string::npos) {
    const std::string report = line.substr(mark + absl::string_view(kReportMark).size());
    const std::pair<std::string, std::string> entry =
        absl::StrSplit(report, absl::MaxSplits(' ', 1));
    reports_.insert(entry);
    line.resize(mark);
  }
  if (line.empty()) return;
  words_.push_back(line);
  while (words_.size() > (relay_prefix_ ? kQuotedLines : kMostKeptLines)) words_.pop_front();
  const std::optional<std::string> prefix = relay_prefix_;
  lock.unlock();
  if (prefix && !is_ending_) RelayLine(*prefix, line);
}

void WatchedProcess::RelayWords(std::string prefix) {
  const std::lock_guard lock(mutex_);
  if (relay_prefix_) return;
  for (const std::string& line : std::exchange(words_, {})) RelayLine(prefix, line);
  relay_prefix_ = std::move(prefix);
}

std::optional<std::string> WatchedProcess::FindReport(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = reports_.find(key);
  return found == reports_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> WatchedProcess::words() const {
  const std::lock_guard lock(mutex_);
  return {words_.begin(), words_.end()};
}

std::string WatchedProcess::QuoteWords() const {
  const std::vector<std::string> all = words();
  if (all.empty()) return "";
  const auto count = static_cast<ptrdiff_t>(std::min(all.size(), kQuotedLines));
  return ": " + absl::StrJoin(all.end() - count, all.end(), "\n    ");
}

std::string WatchedProcess::DescribeEnd() const {
  const std::optional<WorkerFault> fault = child_->FindFault();
  return (fault && !options_.detaches ? fault->description : "has ended") + QuoteWords();
}

}  // namespace pipeshard
