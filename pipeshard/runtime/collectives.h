// Collective communication between threads or processes; docs/collectives.md is the manual.
//
// A rank is its first communicator with everything made from it: communicators, streams and work.
// One thread at a time uses a rank; only Abort may be called from others. No thread works for
// it in the background: a wait on anything runs all of the rank's streams.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pipeshard/base/dtype.h"
#include "pipeshard/base/reduce_op.h"
#include "pipeshard/base/transport_kind.h"

namespace google::protobuf {
class MessageLite;
}

namespace pipeshard::collectives {

namespace internal {
class Group;
class Rank;
struct Queue;
struct Ticket;

constexpr DType TypeAt(const float*) { return DType::kFloat32; }
constexpr DType TypeAt(const double*) { return DType::kFloat64; }
constexpr DType TypeAt(const int32_t*) { return DType::kInt32; }
constexpr DType TypeAt(const int64_t*) { return DType::kInt64; }
constexpr DType TypeAt(const uint8_t*) { return DType::kUInt8; }
}  // namespace internal

// Elements in the caller's memory, which an operation owns until its work has finished. A vector,
// an array or a span converts to one; bf16 and fp16 need the first form.
template <typename Void>
struct Elements {
  Elements() = default;
  Elements(DType type, Void* start, int64_t size) : dtype(type), data(start), count(size) {}
  template <typename Range>
  requires std::ranges::borrowed_range<Range> ||
      std::is_same_v<Range, absl::Span<typename Range::element_type>>
      Elements(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : Elements(internal::TypeAt(std::data(range)), std::data(range), std::ssize(range)) {}

  DType dtype = DType::kUInt8;
  Void* data = nullptr;
  int64_t count = 0;
};
using Input = Elements<const void>;
using Output = Elements<void>;

// The size of each rank's part. Empty means equal parts.
using Counts = absl::Span<const int64_t>;

inline constexpr double kNoDeadline = std::numeric_limits<double>::infinity();

class Stream;

// An operation that has been issued. Copies refer to the same one.
class [[nodiscard]] Work {
 public:
  // Holds back what is later put on `stream` until this has finished. It does not block the host.
  void Wait(Stream& stream) const;
  // Blocks the host until this has finished or failed. After `seconds` it gives
  // kDeadlineExceeded, and the operation stays in flight.
  absl::Status Synchronize(double seconds = kNoDeadline) const;

 private:
  friend class Communicator;
  friend class Stream;
  Work(std::shared_ptr<internal::Rank> rank, std::shared_ptr<internal::Ticket> ticket);

  // Both are null if it finished as it was issued.
  std::shared_ptr<internal::Rank> rank_;
  std::shared_ptr<internal::Ticket> ticket_;
};

// Runs the caller's functions in order. After work that it waits for has failed, it runs no more,
// and its own work has that error.
class Stream {
 public:
  // The function runs inside a later wait of the rank. Of this library it may call only Abort.
  void Enqueue(std::function<void()> function);
  // Work that finishes with everything that is on the stream now.
  Work Record();

 private:
  friend class Communicator;
  friend class Work;
  Stream(std::shared_ptr<internal::Rank> rank, std::shared_ptr<internal::Queue> queue);

  std::shared_ptr<internal::Rank> rank_;
  std::shared_ptr<internal::Queue> queue_;
};

struct ThreadOptions {
  // A communicator fails once a wait has seen nothing move for this long.
  double timeout_seconds = 60;
  std::vector<int> islands;  // A label for each rank. Empty means one island.
};

struct ProcessOptions {
  std::string address;  // HOST:PORT, where rank 0 listens and the others call.
  int rank = 0;
  int size = 1;
  // The same on every rank. Any address but loopback needs one of 20 characters or more, from which
  // gRPC's connections get TLS.
  std::string token;
  // This rank's own host, as the others reach it. Empty means the host in `address`.
  std::string host;
  TransportKind transport = TransportKind::kAutomatic;
  double timeout_seconds = 60;  // As for threads, and also for the ranks to meet.
  std::optional<int> island;    // By default, ranks with the same `host` form an island.
};

// One rank's end of a group. Every rank must issue the same collectives in the same order. Bad
// arguments give work that has failed with kInvalidArgument, and nothing is issued. Any other
// error is final for the communicator, on all of its ranks.
class Communicator {
 public:
  // A communicator for each of `size` threads.
  static absl::StatusOr<std::vector<Communicator>> ForThreads(int size,
                                                              const ThreadOptions& options = {});
  // Returns once all of the processes have met.
  static absl::StatusOr<Communicator> Connect(const ProcessOptions& options);

  explicit Communicator(std::shared_ptr<internal::Group> group);
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  // Aborts if work is unfinished. Otherwise it waits until other hosts have what it sent them.
  ~Communicator();

  int rank() const;
  int size() const;

  // The stream that its operations run on. work.Wait(stream()) orders them after other work.
  Stream& stream();
  Stream CreateStream();

  Work Send(Input input, int peer);
  Work Receive(Output output, int peer);
  // In place, input and output are the same, or the rank's part lies where it belongs in the
  // whole. What only the root uses may be {} on other ranks.
  Work Broadcast(Input input, Output output, int root);
  Work Reduce(Input input, Output output, int root, ReduceOp op = ReduceOp::kSum);
  Work AllReduce(Input input, Output output, ReduceOp op = ReduceOp::kSum);
  Work AllGather(Input part, Output whole, Counts counts = {});
  Work ReduceScatter(Input whole, Output part, ReduceOp op = ReduceOp::kSum, Counts counts = {});
  Work Gather(Input part, Output whole, int root, Counts counts = {});
  Work Scatter(Input whole, Output part, int root, Counts counts = {});
  Work AllToAll(Input input, Output output, Counts input_counts = {}, Counts output_counts = {});

  // Issues the operations that `scope` calls on this communicator as one batch, when it returns.
  // They progress together, so none may write what another uses. Each returns the batch's work.
  Work Coalesce(absl::FunctionRef<void()> scope);

  // The rest, but for Abort, are collectives that block the host.

  // Returns when every rank has called it, and all earlier work on this communicator has finished.
  absl::Status Barrier();

  absl::StatusOr<std::vector<std::string>> AllGatherBytes(absl::string_view bytes);
  absl::Status BroadcastBytes(std::string& bytes, int root);
  template <typename Message>
  absl::StatusOr<std::vector<Message>> AllGatherMessages(const Message& message) {
    std::vector<Message> all(size());
    const absl::Status status =
        AllGatherInto(message, [&](int from) -> Message& { return all[from]; });
    if (!status.ok()) return status;
    return all;
  }
  absl::Status BroadcastMessage(google::protobuf::MessageLite& message, int root);

  // Ranks with the same color form a new communicator, ordered by key and then by rank.
  absl::StatusOr<Communicator> Split(int color, int key = 0);
  absl::StatusOr<Communicator> Duplicate();

  // For any thread. Fails all unfinished and later work of this communicator, on every rank.
  void Abort(absl::string_view reason);

 private:
  absl::Status AllGatherInto(const google::protobuf::MessageLite& message,
                             absl::FunctionRef<google::protobuf::MessageLite&(int)> target);
  Work WorkOf(std::shared_ptr<internal::Ticket> ticket) const;
  void Leave();

  std::shared_ptr<internal::Group> group_;
  Stream stream_;
};

}  // namespace pipeshard::collectives
