// A batch of collectives as NCCL and the GPU's copy engine run it.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cuda/nccl_call.h"

namespace pipeshard::cuda {

struct NcclBatch {
  std::vector<DeviceCopy> before;
  std::vector<NcclCall> calls;  // One group. There is none with only one rank.
  std::vector<DeviceCopy> after;
};

// How much memory of its own the batch needs while it runs.
int64_t StagingBytes(absl::Span<const Collective> batch, const CommunicatorSpec& spec);

absl::StatusOr<NcclBatch> LowerBatch(absl::Span<const Collective> batch,
                                     const CommunicatorSpec& spec, std::byte* staging);

}  // namespace pipeshard::cuda
