#pragma once

#include <string>
#include <vector>

#include "pipeshard/launcher/workers.h"

namespace pipeshard {
namespace proto {
class Plan;
}

// The options of salloc for a node for each of the plan's hosts. Slurm gives all nodes the same, so
// each gets the CPUs, the memory and the GPUs of the host that needs the most.
std::vector<std::string> SlurmRequest(const proto::Plan& plan, const SlurmNodes& nodes);

}  // namespace pipeshard
