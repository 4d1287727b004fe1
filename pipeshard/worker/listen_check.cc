#include "pipeshard/worker/listen_check.h"

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/listen_address.h"
#include "pipeshard/worker/folders.h"

namespace pipeshard {

absl::Status CheckWorkerOptions(const WorkerOptions& options) {
  RETURN_IF_ERROR(CheckListenAddress(options.listen, options.secrets, "worker"));
  // A launcher names its own folders, which this host may lack.
  return options.is_attached ? absl::OkStatus() : CheckFoldersExist(options.folders);
}

}  // namespace pipeshard
