// What a rank does for a batch of collectives, as rounds of transfers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "pipeshard/runtime/algorithms/communicator_options.h"
#include "pipeshard/runtime/algorithms/topology.h"

namespace pipeshard {

struct Round {
  struct Send {
    int peer = 0;
    const std::byte* source = nullptr;
    int64_t bytes = 0;
    // Set where only the two ends know the size, so that they have to compare it.
    const Collective* announced = nullptr;
  };
  struct Receive {
    int peer = 0;
    std::byte* target = nullptr;
    int64_t bytes = 0;
    const Collective* announced = nullptr;
    // If set, the target gets the reduction of this with what arrives. It may be the target.
    const std::byte* operand = nullptr;
    DType dtype = DType::kUInt8;
    ReduceOp op = ReduceOp::kSum;
    bool operand_is_first = true;
  };
  // Source and target may be the same.
  struct Copy {
    const std::byte* source = nullptr;
    std::byte* target = nullptr;
    int64_t bytes = 0;
    DType dtype = DType::kUInt8;
    int divisor = 1;
  };

  // These progress together. Between two ranks, they match in order.
  std::vector<Send> sends;
  std::vector<Receive> receives;
  std::vector<Copy> copies;  // Made afterwards.
};

// Gathers the rounds of a batch. A collective is written in segments, and a segment in phases of
// numbered steps, on which all ranks agree. Segments share their rounds for as long as they fit in
// the staging memory together.
class RankSchedule {
 public:
  static int64_t StagingBytes(const CommunicatorOptions& options, int ranks);

  RankSchedule(const Topology& topology, const CommunicatorOptions& options, std::byte* staging)
      : topology_(topology), options_(options), staging_(staging) {}

  const Topology& topology() const { return topology_; }
  const CommunicatorOptions& options() const { return options_; }
  // The most that a segment may cover, and one rank's share of it. Both suit any element.
  int64_t segment_bytes() const { return StagingBytes(options_, topology_.size()); }
  int64_t share_bytes() const { return segment_bytes() / topology_.size(); }

  // All ranks pass the same values: the segment stages at most `pieces` pieces of `bytes`.
  void BeginSegment(int64_t bytes, int pieces = 1);
  std::byte* Stage(int64_t bytes);
  // What follows runs after everything so far.
  void Fence();

  Round& At(int phase, int step) { return open_[{phase, step}]; }
  // Adds a copy to the end of a phase, unless it would change nothing.
  void Copy(int phase, const Round::Copy& copy);

  std::vector<Round> Finish();

 private:
  const Topology& topology_;
  const CommunicatorOptions& options_;
  std::byte* const staging_;
  int64_t promised_bytes_ = 0;
  int64_t staged_bytes_ = 0;
  std::map<std::pair<int, int>, Round> open_;
  std::vector<Round> rounds_;
};

}  // namespace pipeshard
