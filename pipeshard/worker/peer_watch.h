#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Asks the other hosts of a job for their progress. They answer whatever their devices do, so an
// answer is also a sign of life, and a slow host is never taken for a lost one. It has no thread,
// and one thread at a time uses it.
class PeerWatch {
 public:
  // `addresses` has a HOST:PORT for each host. Nothing is connected before the first question.
  PeerWatch(absl::Span<const std::string> addresses, int own_host, Caller caller);
  ~PeerWatch();

  // These two find a host that this one cannot reach, although the launcher may. Call Check after
  // each watch interval of a wait. It does not block, asks nothing in a wait's first half second,
  // and fails with kUnavailable once a host has been silent for seven seconds. Hosts on loopback
  // cannot be cut off, and are not checked.
  void BeginWait();
  absl::Status Check();

  // The sum of their progress. A device can wait long for a peer that itself waits for a third, so
  // only the whole job's progress tells a slow one from a stuck one. A silent host has not moved.
  // One that answers, and has begun fewer than `awaited_runs` runs, always has. Takes up to a
  // second.
  int64_t AskProgress(int64_t awaited_runs);
  // Those that give no answer within a second.
  std::vector<int> FindSilentHosts();

 private:
  struct Peer;
  struct Calls;

  void Ask(Peer& peer);
  void AskAll();
  void TakeAnswers(int wait_milliseconds);

  const Caller caller_;
  std::unique_ptr<Calls> calls_;
  std::vector<Peer*> remote_;  // Those that are not on loopback.
  size_t turn_ = 0;            // Among those.
  int64_t late_answers_ = 0;

  double now_ = 0;  // In seconds, on a clock that runs only during waits.
  double wait_began_ = 0;
  int64_t lap_began_ = 0;  // On ClockNanoseconds.
};

}  // namespace pipeshard
