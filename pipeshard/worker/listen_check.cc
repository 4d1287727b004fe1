#include "pipeshard/worker/listen_check.h"

#include "pipeshard/runtime/transport/listen_address.h"

namespace pipeshard {

absl::Status CheckWorkerOptions(const WorkerOptions& options) {
  return CheckListenAddress(options.listen, options.secrets, "worker");
}

}  // namespace pipeshard
