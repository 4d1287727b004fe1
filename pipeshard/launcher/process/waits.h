#pragma once

#include <atomic>
#include <string>

namespace pipeshard {

// What ends a wait early.
struct WaitLimits {
  double timeout_seconds = 0;  // Without progress.
  const std::atomic<bool>* cancel = nullptr;

  bool cancelled() const { return cancel != nullptr && cancel->load(); }
};

// Something wrong with a worker's process.
struct WorkerFault {
  bool has_ended = false;   // Otherwise it is suspended, and may yet go on.
  std::string description;  // "exited with status 3".
};

}  // namespace pipeshard
