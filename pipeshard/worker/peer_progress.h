#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Asks the other hosts of a job how far they are. A device can wait long for a peer that is itself
// waiting for a third, so only the progress of the whole job tells a slow one from a stuck one.
class PeerProgress {
 public:
  // `addresses` has a HOST:PORT for each host. Nothing is connected before the first question.
  PeerProgress(absl::Span<const std::string> addresses, int own_host, Caller caller);
  ~PeerProgress();

  // The sum of their latest answers. Takes at most a second; a silent host has not moved. One that
  // answers, and has begun fewer than `awaited_runs` runs, always has.
  int64_t Ask(int64_t awaited_runs);
  // Those that did not answer the latest question.
  std::vector<int> SilentHosts() const;

 private:
  struct Peer;

  Caller caller_;
  std::vector<Peer> peers_;
  int64_t late_answers_ = 0;
};

}  // namespace pipeshard
