// The stream API of the collectives: what a back end implements, and the executor and the public
// API of collectives.h use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeshard/base/dtype.h"
#include "pipeshard/base/ids.h"
#include "pipeshard/base/reduce_op.h"
#include "pipeshard/runtime/operation.h"

namespace pipeshard {

// Where a rank runs.
struct Member {
  DeviceId device;
  int host = 0;
  // Collectives move as few bytes as they can between islands. Without a label, it is the host.
  std::optional<int> island;
  bool is_gpu = false;
  std::string name = {};  // For messages, in place of the device and the host.
};

// By a communicator's id: opaque bytes that its ranks need in order to meet, such as NCCL's id.
using CommunicatorKeys = std::map<int, std::string>;

struct CommunicatorSpec {
  int id = 0;                   // The same on every rank, and unique in the job.
  std::vector<Member> members;  // By rank.
  int rank = 0;
  // Whether its operations overlap compute, and so should leave most of a GPU to that.
  bool runs_beside = false;
};

// A message that comes `count` more times, each `stride` bytes further on.
struct Repeats {
  int64_t count = 0;
  int64_t stride = 0;

  bool operator==(const Repeats&) const = default;
};

// One rank's description of a collective, a send or a receive. Counts are in elements, and may be
// 0. A "whole" is the ranks' parts one after another, in the order of the ranks.
//
// Input and output must not overlap, unless the operation is in place: they are the same address,
// or the rank's part is given where it lies in the whole. Nothing but the output is written.
struct Collective {
  enum class Kind : uint8_t {
    kSend,           // `count` of input to `peer`. Those between two ranks match in order.
    kReceive,        // `count` of output from `peer`. From itself, a rank receives in one batch.
    kBroadcast,      // `count` of the root's input to every output.
    kReduce,         // `count` of every input to the root's output.
    kAllReduce,      // `count` of every input to every output.
    kAllGather,      // Each input is a part, and each output the whole.
    kReduceScatter,  // Each input is a whole, and each output a part.
    kGather,         // Each input is a part, and the root's output the whole.
    kScatter,        // The root's input is the whole, and each output a part.
    kAllToAll,       // Part j of rank i's input becomes part i of rank j's output.
    kBarrier,
  };

  // Unless its data goes through this communicator, the ranks only check that they agree.
  enum class Route : uint8_t { kHere, kAmongGpus, kElsewhere };

  Kind kind = Kind::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;      // For the three kinds that reduce.
  const std::byte* input = nullptr;  // Device addresses. One that the rank does not use is ignored.
  std::byte* output = nullptr;
  int64_t count = 0;  // Where there are parts, the size of each, unless `counts` is given.
  // The size of each rank's part, the same on all ranks. For kAllToAll they are the parts of this
  // rank's input and `output_counts` those of its output; with these it cannot be in place.
  std::vector<int64_t> counts;
  std::vector<int64_t> output_counts;
  int peer = 0;     // Or the root.
  Repeats repeats;  // Of a send or a receive. Its two ends may differ in the stride only.
  // The rest is only for CPUs. These two give each part of a whole an address of its own.
  std::vector<const std::byte*> input_parts;
  std::vector<std::byte*> output_parts;
  Route route = Route::kHere;

  bool operator==(const Collective&) const = default;
};

// An all-to-all of rows, whose counts earlier work on the stream leaves in the device's memory.
struct CountedAllToAll {
  // For counts that the host has read. It refuses more rows than there is room for.
  absl::StatusOr<Collective> With(absl::Span<const int64_t> sent_and_received) const;

  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  int64_t row_bytes = 0;
  int64_t input_rows = 0;
  int64_t output_rows = 0;
  const int64_t* counts = nullptr;  // For each rank the rows that go, and then those that come.
  bool returns = false;             // Whether those two trade places.
};

// One rank's end of a group of devices. Its operations must all go on one stream, in the order in
// which the other ranks enqueue their counterparts. An operation owns its memory from its start on
// the stream until it finishes. If it never finishes, destroy the communicator first: that is what
// stops peers from reaching the operation and its memory.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // One operation for a batch whose entries progress together, so none may write what another
  // uses. Every rank must batch the same collectives in the same order; sends and receives may be
  // batched in any way, and a send may wait for its receive. Ranks that disagree get an error when
  // the operation runs. A run allocates nothing, and reductions give the same bits on every rank
  // and in every run.
  virtual std::unique_ptr<Operation> Prepare(absl::Span<const Collective> batch) = 0;
  // Its runs wait for the counts, and do allocate. All ranks must be of one kind.
  virtual std::unique_ptr<Operation> PrepareCounted(const CountedAllToAll& exchange) = 0;
};

}  // namespace pipeshard
