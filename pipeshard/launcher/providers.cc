#include "pipeshard/launcher/providers.h"

#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/local_workers.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<WorkerProvider>> CreateProvider(const LaunchOptions& options) {
  ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(options.credentials));
  if (const auto* daemons = std::get_if<Daemons>(&options.workers)) {
    return CreateDaemonProvider(*daemons, std::move(secrets));
  }
  if (!std::holds_alternative<LocalWorkers>(options.workers)) {
    return absl::UnimplementedError("this build starts workers only on this machine");
  }
  return std::make_unique<LocalWorkerProvider>(options.worker_program);
}

}  // namespace pipeshard
