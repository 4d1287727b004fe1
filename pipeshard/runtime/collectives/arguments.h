#pragma once

#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/communicator.h"

namespace pipeshard::collectives::internal {

// Gives a collective that has its kind, op, peer and counts the rest: type, count and addresses.
// Refuses arguments that do not fit together.
absl::Status Complete(Collective& collective, Input input, Output output,
                      const CommunicatorSpec& spec);

absl::Status CheckTimeout(double seconds);

}  // namespace pipeshard::collectives::internal
