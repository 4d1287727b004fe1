#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "pipeshard/launcher/process/child_process.h"

namespace pipeshard {

// Where a line has this, a key, a space and a value follow. All other lines are words for people.
inline constexpr const char* kReportMark = "pipeshard-report ";

// A command such as ssh or srun, whose output and errors a thread reads. Thread-safe.
class WatchedProcess {
 public:
  struct Options {
    // Its first line of input, if any. An empty line then follows each second, as a sign of life.
    std::string first_line = {};
    // Whether the command leaves a process behind to do its work, and ends with that one's output.
    bool detaches = false;
    // How long it may take to end once its input has, before it is killed.
    double seconds_to_end = 4;
  };

  static absl::StatusOr<std::unique_ptr<WatchedProcess>> Start(std::vector<std::string> command,
                                                               Options options);
  ~WatchedProcess() { End(); }

  // One more line of input, for a command that has a first one.
  void SendLine(const std::string& line);
  // Ends its input, and passes on no more words.
  void BeginEnding() { is_ending_ = true; }
  // Also waits for it. Only one thread may call this.
  void End();
  // Whether the kernel sends it SIGTERM when its input ends, as it does when this process is
  // killed. Only for a command without input.
  void TerminateWithInput(bool is_on);
  // Passes the words so far, and later ones, on to standard error.
  void RelayWords(std::string prefix);

  std::optional<std::string> FindReport(const std::string& key) const;
  // Once true, all reports and words are in.
  bool has_ended() const { return has_ended_; }
  // The latest; only a few once they are relayed.
  std::vector<std::string> words() const;
  // For an error: ": " and its last words, or nothing if it was silent.
  std::string QuoteWords() const;
  // Once it has ended: such as "exited with status 255", and its last words.
  std::string DescribeEnd() const;

 private:
  WatchedProcess(std::unique_ptr<ChildProcess> child, Pipe input, Descriptor output,
                 Options options);

  void Watch();
  bool ReadOutput();
  void TakeLine(std::string line);
  void WriteInput();

  const std::unique_ptr<ChildProcess> child_;
  const Options options_;
  // Holding both ends, this process gets no SIGPIPE.
  Pipe input_;
  Descriptor output_;
  std::string partial_line_;
  std::atomic<bool> is_ending_ = false;
  std::atomic<bool> has_ended_ = false;

  mutable std::mutex mutex_;
  std::string unsent_;
  std::map<std::string, std::string> reports_;
  std::deque<std::string> words_;
  std::optional<std::string> relay_prefix_;

  std::thread thread_;
};

}  // namespace pipeshard
