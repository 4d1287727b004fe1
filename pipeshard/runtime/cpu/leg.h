#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pipeshard/runtime/algorithms/signature.h"
#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

// All that one round sends to a peer, or receives from it. The transport gets as many messages at
// once as it can, and packs the small ones.
class Leg {
 public:
  // Both ends cut messages at `most_bytes`, so that a long one shows progress.
  Leg(Peers& peers, int peer, bool sending, int64_t most_bytes);

  // A receiver compares signatures with its own before it takes anything that follows them.
  void AddSignatures(absl::Span<const Signature> signatures);
  void AddData(const std::byte* start, int64_t bytes, ReceiveAccumulation accumulation = {});

  void Start();
  absl::StatusOr<CpuOperation::Step> Advance();

  int peer() const { return peer_; }
  bool finished() const { return next_ == parcels_.size(); }

 private:
  // One batch of the transport.
  struct Parcel {
    size_t first = 0;
    size_t count = 0;
    int64_t bytes = 0;
    const Signature* expected = nullptr;  // Set if its one message is signatures to compare.
  };

  void Add(absl::Span<std::byte> message, const ReceiveAccumulation& accumulation,
           const Signature* expected);
  void StartParcel();
  absl::Status Compare(const Parcel& parcel) const;

  Peers* peers_;
  int peer_;
  bool sending_;
  int64_t most_bytes_;
  ChannelEnd* end_;
  std::vector<absl::Span<std::byte>> messages_;
  std::vector<ReceiveAccumulation> accumulations_;
  std::vector<std::vector<Signature>> signatures_;
  std::vector<Parcel> parcels_;
  size_t next_ = 0;
};

}  // namespace pipeshard
