#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/runtime/operation.h"

namespace pipeshard::cuda {

// An operation as a GPU's stream issues it: in pieces, none of which waits. Until it has been
// issued whole, the later entries of its stream are held back, and the other streams go on.
class CudaOperation : public Operation {
 public:
  enum class Kind : uint8_t {
    kKernels,
    kTransfer,      // Without NCCL. Later operations of kNcclTransfer are held back behind it.
    kNcclTransfer,  // It starts when all earlier transfers of the device have been issued whole.
  };

  enum class Step : uint8_t {
    kBlocked,  // The device's doorbell rings when it is worth trying again.
    kPolling,  // It waits for the GPU or for NCCL, which ring no bell.
    kMoved,    // No NCCL call is in progress, so the device may put an event on the stream.
    kIssued,   // The rest is on the stream. The next call of Advance starts the operation afresh.
  };

  virtual Kind kind() const = 0;

  // Called on the device's thread, with the GPU current. Earlier work may still be on the stream,
  // even that of this operation's last run, so a host step must first wait for an event there.
  virtual absl::StatusOr<Step> Advance(cudaStream_t stream) = 0;

  // The ranks that it may be waiting for, for a message; empty if there are none.
  virtual std::string MissingRanks() const = 0;
};

}  // namespace pipeshard::cuda
