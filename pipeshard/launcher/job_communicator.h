// Collectives on the devices of a running job, between its steps. Job::OpenCommunicator gives one.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeshard/base/reduce_op.h"
#include "pipeshard/base/tensor.h"

namespace pipeshard {

// One collective, with the inputs of all ranks.
struct JobCollective {
  enum class Kind : uint8_t {
    kSend,  // From `root` to `target`.
    kBroadcast,
    kReduce,
    kAllReduce,
    kAllGather,  // The inputs of a gather may differ in size.
    kReduceScatter,
    kGather,
    kScatter,
    kAllToAll,
    kBarrier,
  };

  Kind kind = Kind::kBarrier;
  // By rank, all of one type. A send, a broadcast and a scatter use only the root's.
  std::vector<Tensor> inputs = {};
  // In place of `inputs`: each rank gives its copy of this weight, which stays as it is. It must
  // not be sharded.
  std::string weight = {};
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  int target = 0;
  // The elements that each rank gets from a scatter or a reduce-scatter. An all-to-all takes such a
  // list for each sending rank, one after another. Empty means equal parts.
  std::vector<int64_t> counts = {};
};

// By rank. A send, a broadcast and a reduction of whole tensors keep the input's shape, and other
// results are flat. A rank that gets nothing has an empty tensor.
using RankResults = std::vector<Tensor>;

// Its ranks are the devices of some stages, in order. A call is a call of its job: it needs every
// step's result to be collected, and a host takes and gives at most 1 GiB in it.
class JobCommunicator {
 public:
  int size() const { return size_; }

  absl::StatusOr<RankResults> Run(const JobCollective& collective);
  // As one batch, in which small tensors travel together.
  absl::StatusOr<std::vector<RankResults>> RunCoalesced(absl::Span<const JobCollective> batch);

 private:
  friend class Job;
  using Runner =
      std::function<absl::StatusOr<std::vector<RankResults>>(absl::Span<const JobCollective>)>;

  JobCommunicator(int size, Runner runner) : size_(size), runner_(std::move(runner)) {}

  int size_;
  Runner runner_;
};

}  // namespace pipeshard
