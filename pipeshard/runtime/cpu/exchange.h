#pragma once

#include <string>
#include <vector>

#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

struct Message {
  int peer = 0;
  absl::Span<std::byte> bytes;
};

// Sends and receives that progress together. Collectives are made of these.
class Exchange final : public CpuOperation {
 public:
  Exchange(Peers& peers, absl::Span<const Message> sends, absl::Span<const Message> receives);

  absl::StatusOr<Step> Advance() override;
  bool computes() const override { return false; }
  std::string MissingRanks() const override;

 private:
  // All messages on one channel.
  struct Leg {
    int peer = 0;
    ChannelEnd* end = nullptr;
    std::vector<absl::Span<std::byte>> messages;
    bool open = false;
  };

  void AddLegs(absl::Span<const Message> messages, bool sending);

  Peers& peers_;
  std::vector<Leg> legs_;
  bool started_ = false;
};

}  // namespace pipeshard
