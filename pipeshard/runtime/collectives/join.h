// How the public communicator is made from transports that exist already, as in a worker.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/runtime/algorithms/communicator_options.h"
#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard::collectives {

// What the ranks of one host share.
struct Links {
  Transport* local = nullptr;
  Transport* network = nullptr;  // To other hosts, if there are any.
  // Connects the senders that have been opened on `network`. Split calls it from each rank's
  // thread, once all of the receivers are open.
  std::function<absl::Status()> connect;
  std::shared_ptr<void> owner;  // Kept until the last rank has gone.
  double timeout_seconds = 60;
  bool cores_are_shared = false;  // If so, a waiting rank never spins.
  CommunicatorOptions options;    // Must be the same on every host.
  // A thread of the rank then runs its work while nobody waits, any thread may use the rank, and
  // its communicators have mailboxes.
  bool is_asynchronous = false;
  // Optional: whether a host's process has ended, where the network may not notice.
  std::function<bool(int host)> has_ended;
};

// Opens one rank's channels to all others, and waits for nobody. Before the first operation, every
// rank must have joined and each host must have connected its senders. The rank and those split
// from it use the channels of communicators numbered `spec.id` and up, three for each: data,
// notices and letters.
Communicator Join(const CommunicatorSpec& spec, Links links);

}  // namespace pipeshard::collectives
