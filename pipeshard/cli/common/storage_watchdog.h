#pragma once

#include <thread>

namespace pipeshard::cli {

// While it lives, a read or write of a file that makes no progress for `timeout_seconds` ends the
// process with status 1 and an error that names the file. Such a call cannot be interrupted, so
// nothing is unwound: workers end when their pipe closes, and an unnamed draft just vanishes.
class StorageWatchdog {
 public:
  explicit StorageWatchdog(double timeout_seconds);

 private:
  std::jthread thread_;
};

}  // namespace pipeshard::cli
