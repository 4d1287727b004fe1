#include "pipeshard/cli/common/storage_watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"

namespace pipeshard::cli {
namespace {

void Watch(const std::stop_token& stop, double timeout_seconds) {
  std::mutex mutex;
  std::condition_variable_any never_notified;
  std::unique_lock lock(mutex);
  StallDetector detector(timeout_seconds);
  while (
      !never_notified.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested(); })) {
    const std::optional<FileCall::Sighting> call = FileCall::Oldest();
    if (!call || !detector.HasStalled(call->number)) continue;
    PrintNote(absl::StrCat("error: ", call->description, " has made no progress for ",
                           FormatSeconds(timeout_seconds),
                           "; if the storage is only slow, raise --timeout\n"));
    std::_Exit(1);
  }
}

}  // namespace

// Even healthy storage can pause for longer than the shortest timeouts.
StorageWatchdog::StorageWatchdog(double timeout_seconds)
    : thread_(Watch, std::max(timeout_seconds, 1.0)) {}

}  // namespace pipeshard::cli
