#pragma once

#include <memory>
#include <string>

#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/cuda/mixed/staged_batch.h"
#include "pipeshard/runtime/cuda/operation.h"

namespace pipeshard::cuda {

// What the operations of one communicator share, since they follow each other on one stream.
struct Staging {
  std::byte* memory = nullptr;  // Pinned.
  int64_t bytes = 0;
  cudaEvent_t filled = nullptr;
};

// A GPU's part of a batch that has CPU ranks too. It copies the inputs to the host, runs the batch
// there, and copies the outputs back.
class MixedOperation final : public CudaOperation {
 public:
  struct Parts {
    StagedBatch batch;
    Staging staging;
    std::unique_ptr<CpuOperation> on_host;
    // Both or neither: what the GPUs do among themselves, before and after the rest.
    std::unique_ptr<Operation> gather;
    std::unique_ptr<Operation> spread;
  };

  explicit MixedOperation(Parts parts) : parts_(std::move(parts)) {}

  Kind kind() const override { return parts_.gather ? Kind::kNcclTransfer : Kind::kTransfer; }
  absl::StatusOr<Step> Advance(cudaStream_t stream) override;
  std::string MissingRanks() const override;

 private:
  enum class Phase : uint8_t { kGathering, kCopying, kOnHost, kSpreading };

  // Each returns kIssued when its phase is over.
  absl::StatusOr<Step> Gather(cudaStream_t stream);
  absl::StatusOr<Step> AwaitInputs() const;
  absl::StatusOr<Step> RunOnHost(cudaStream_t stream);
  absl::StatusOr<Step> AdvancePhase(cudaStream_t stream);

  Parts parts_;
  Phase phase_ = Phase::kGathering;
};

}  // namespace pipeshard::cuda
