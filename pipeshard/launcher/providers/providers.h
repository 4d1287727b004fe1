#pragma once

#include <memory>

#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/providers/worker_provider.h"

namespace pipeshard {

// For `options.workers`. It starts and calls nothing yet.
absl::StatusOr<std::unique_ptr<WorkerProvider>> CreateProvider(const LaunchOptions& options);

// Its part for daemons.
std::unique_ptr<WorkerProvider> CreateDaemonProvider(Daemons daemons, Secrets secrets);

}  // namespace pipeshard
