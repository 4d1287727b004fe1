#pragma once

#include <memory>
#include <vector>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(Peers peers, const AllReduceOptions& options);

  std::unique_ptr<Operation> PrepareExchange(absl::Span<const Message> sends,
                                             absl::Span<const Message> receives) override;
  std::unique_ptr<Operation> PrepareAllReduce(absl::Span<float> values, bool contributes) override;

 private:
  AllReduceOptions options_;
  // Shared by its operations, which run one at a time. It must outlive the channels.
  std::vector<float> staging_;
  Peers peers_;
};

}  // namespace pipeshard
