#pragma once

#include <cstdint>
#include <memory>

#include "pipeshard/runtime/algorithms/communicator_options.h"
#include "pipeshard/runtime/device.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

struct CpuOptions {
  // To the devices of other hosts, if there are any. It must outlive the back end.
  Transport* network = nullptr;
  bool cores_are_shared = false;    // If so, a waiting device never spins.
  CommunicatorOptions collectives;  // Must be the same on every host.
};

// A CPU device is the thread that creates it: all of its work runs inside Synchronize.
std::unique_ptr<Backend> CreateCpuBackend(const CpuOptions& options);

}  // namespace pipeshard
