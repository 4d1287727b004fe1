#pragma once

#include <string>
#include <vector>

#include "pipeshard/runtime/algorithms/schedule.h"
#include "pipeshard/runtime/cpu/leg.h"

namespace pipeshard {

// Runs the rounds of a batch, one after another.
//
// The batch's signatures travel ahead of the first message to each peer. Ranks that disagree may
// have chosen different peers, so each also sends them to the next rank at once: somewhere round
// that ring two neighbours differ.
class BatchOperation final : public CpuOperation {
 public:
  BatchOperation(Peers& peers, std::vector<Round> rounds, absl::Span<const Signature> signatures,
                 int64_t most_message_bytes);

  absl::StatusOr<Step> Advance() override;
  bool computes() const override { return false; }
  std::string MissingRanks() const override;

  // The ranks that it is blocked on, in order.
  std::vector<int> Missing() const;

 private:
  struct Stage {
    std::vector<Leg> legs;
    std::vector<Round::Copy> copies;
  };

  Peers& peers_;
  std::vector<Stage> stages_;
  size_t next_ = 0;
  bool started_ = false;  // The next stage.
};

}  // namespace pipeshard
