// The daemon of one host: the service of proto/worker.proto around the runtime.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

struct WorkerOptions {
  std::string listen;                // HOST:PORT; port 0 picks a free one.
  Secrets secrets;                   // Any address but loopback needs TLS.
  std::vector<std::string> folders;  // It touches files only under these.
  std::optional<int> cpu_devices;    // The most that it offers. By default, any number.
  // Whether a launcher has started it for one job, and ends it. It then waits for a launcher that
  // is suspended, and has no health service.
  bool is_attached = false;
  // Gets a line for each event, from any thread. It may be empty.
  std::function<void(const std::string&)> log;
};

class Worker {
 public:
  // Serves on threads of its own until it is destroyed.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(const WorkerOptions& options);

  // Cancels the work in progress. Devices finish the kernel that they are in, and nothing else.
  ~Worker();

  int port() const;

  // Refuses new jobs, fails the health check, and asks the present job to save and leave.
  void Drain();
  bool is_leased() const;

 private:
  struct Parts;
  explicit Worker(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace pipeshard
