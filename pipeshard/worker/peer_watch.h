#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Finds a host that this one cannot reach, although the launcher may. During a long wait it asks
// the others for a sign of life, which they give whatever their devices do; so a slow host is never
// taken for a lost one. It has no thread, and one thread at a time uses it.
class PeerWatch {
 public:
  // `addresses` has a HOST:PORT for each host. Those on loopback cannot be cut off, and are not
  // watched. Nothing is connected before a wait has lasted half a second.
  PeerWatch(absl::Span<const std::string> addresses, int own_host, Caller caller);
  ~PeerWatch();

  void BeginWait();
  // Call it after each watch interval of the wait. It does not block, and fails with kUnavailable
  // once a host has been silent for seven seconds.
  absl::Status Check();

 private:
  class Questions;

  std::unique_ptr<Questions> questions_;
};

}  // namespace pipeshard
