#pragma once

#include <string>
#include <vector>

#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// What every worker that a job starts has in common, wherever it runs.
struct WorkerSetup {
  Secrets secrets;                 // The launcher's. Whoever starts the workers draws the token.
  std::vector<std::string> flags;  // For `pipeshard worker`. They name files, and hold no secret.
};

}  // namespace pipeshard
