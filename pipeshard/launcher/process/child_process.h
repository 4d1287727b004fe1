#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/base/file.h"
#include "pipeshard/launcher/process/waits.h"

namespace pipeshard {

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

absl::StatusOr<Pipe> OpenPipe();

// A program whose standard input and output are pipes to this process. It has its own process
// group, so a terminal's Ctrl-C reaches only the parent. The destructor kills and reaps it.
class ChildProcess {
 public:
  // `variables` are added to this process's environment. No shell is involved.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(
      std::vector<std::string> arguments, const std::map<std::string, std::string>& variables);
  // On the caller's streams, so not for ReadLine. Its errors go to `output` too.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> StartOn(std::vector<std::string> arguments,
                                                               const Descriptor& input,
                                                               const Descriptor& output);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  // The next line of its output, without the line end. While the child is silent, an error from
  // `check` ends the wait.
  absl::StatusOr<std::string> ReadLine(const WaitLimits& limits,
                                       const std::function<absl::Status()>& check = {});
  std::optional<WorkerFault> FindFault() const;
  void Kill() const;
  // Also that of its group. No other process can get it while this object lives.
  pid_t id() const { return id_; }

 private:
  ChildProcess(pid_t id, Descriptor input, Descriptor output)
      : id_(id), input_(std::move(input)), output_(std::move(output)) {}

  pid_t id_;  // Stays ours until the destructor, since nothing else reaps it.
  Descriptor input_;
  Descriptor output_;
};

}  // namespace pipeshard
