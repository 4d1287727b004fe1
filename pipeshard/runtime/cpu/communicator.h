#pragma once

#include <memory>

#include "pipeshard/runtime/algorithms/communicator_options.h"
#include "pipeshard/runtime/algorithms/topology.h"
#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cpu/batch_operation.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(Peers peers, const CommunicatorOptions& options);

  std::unique_ptr<Operation> Prepare(absl::Span<const Collective> batch) override;
  std::unique_ptr<Operation> PrepareCounted(const CountedAllToAll& exchange) override;
  std::unique_ptr<BatchOperation> PrepareBatch(absl::Span<const Collective> batch);

  Peers& peers() { return peers_; }

 private:
  const CommunicatorOptions options_;
  const Topology topology_;
  // Shared by its operations, which run one at a time. It must outlive the channels.
  std::unique_ptr<std::byte[]> staging_;
  Peers peers_;
};

}  // namespace pipeshard
