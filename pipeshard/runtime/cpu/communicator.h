#pragma once

#include <memory>
#include <vector>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(Peers peers, const CommunicatorOptions& options);

  std::unique_ptr<Operation> Prepare(absl::Span<const Collective> batch) override;

 private:
  CommunicatorOptions options_;
  // Shared by its operations, which run one at a time. It must outlive the channels.
  std::vector<float> staging_;
  Peers peers_;
};

}  // namespace pipeshard
