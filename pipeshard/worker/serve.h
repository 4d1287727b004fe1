// The daemon of one host: the service of proto/worker.proto around the runtime.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace pipeshard {

struct WorkerOptions {
  std::string listen;  // HOST:PORT; port 0 picks a free one.
  std::string token;   // Every call must carry it. May be empty only on a loopback address.
};

class Worker {
 public:
  // Serves on threads of its own until it is destroyed.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(const WorkerOptions& options);

  // Cancels the work in progress. Devices finish the kernel that they are in, and nothing else.
  ~Worker();

  int port() const;

 private:
  struct Parts;
  explicit Worker(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace pipeshard
