#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/runtime/operation.h"

namespace pipeshard {

// Where a rank runs. Devices are numbered across the whole job.
struct Member {
  int device = 0;
  int host = 0;
};

struct CommunicatorSpec {
  int id = 0;                   // The same on every rank, and unique in the job.
  std::vector<Member> members;  // By rank.
  int rank = 0;
};

// Device memory that goes to, or comes from, another rank.
struct Message {
  int peer = 0;
  absl::Span<std::byte> bytes;
};

// One rank's end of a group of devices. Its operations must all go on one stream, in the order in
// which the other ranks enqueue their counterparts. An operation owns its memory from its start on
// the stream until it finishes. If it never finishes, destroy the communicator first: that is what
// stops peers from reaching the operation and its memory.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Sends and receives that progress together. Messages have no tags: those between two ranks
  // match in order and must have equal sizes. A send may wait for its receive.
  virtual std::unique_ptr<Operation> PrepareExchange(absl::Span<const Message> sends,
                                                     absl::Span<const Message> receives) = 0;

  // Replaces `values` with their sum over the ranks that contribute. Every rank gets the same
  // bits, on every run.
  virtual std::unique_ptr<Operation> PrepareAllReduce(absl::Span<float> values,
                                                      bool contributes) = 0;
};

}  // namespace pipeshard
