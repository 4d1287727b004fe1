#pragma once

#include "absl/status/status.h"

namespace pipeshard {

// Raises this process's limit on descriptors as far as a job of that many hosts may need, with that
// many devices here. Refuses the job if the hard limit is too low: UCX aborts when they run out.
absl::Status ReserveDescriptors(int hosts, int devices);

}  // namespace pipeshard
