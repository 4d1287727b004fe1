#pragma once

#include <cstdint>
#include <memory>

#include "pipeshard/runtime/device.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

struct AllReduceOptions {
  // The most that a rank sends in one round, and the size of a communicator's staging buffer.
  int64_t chunk_bytes = int64_t{512} << 10;
  // Up to this size, few rounds matter more than few bytes.
  int64_t small_bytes = int64_t{32} << 10;
};

struct CpuOptions {
  // To the devices of other hosts, if there are any. It must outlive the back end.
  Transport* network = nullptr;
  bool cores_are_shared = false;  // If so, a waiting device never spins.
  AllReduceOptions all_reduce;    // Must be the same on every host.
};

// A CPU device is the thread that creates it: all of its work runs inside Synchronize.
std::unique_ptr<Backend> CreateCpuBackend(const CpuOptions& options);

}  // namespace pipeshard
