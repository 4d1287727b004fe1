// The pieces of a communication, and how they are put on a stream.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "absl/status/status.h"
#include "pipeshard/runtime/communicator.h"

namespace pipeshard::cuda {

// ncclInProgress is no error.
absl::Status Check(ncclResult_t result, absl::string_view call);

// `rows` pieces of `bytes` each, within the GPU's memory.
struct DeviceCopy {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  int64_t bytes = 0;
  int64_t rows = 1;
  int64_t source_stride = 0;
  int64_t target_stride = 0;
};

// The function of NCCL that has the name of the kind, with its arguments.
struct NcclCall {
  Collective::Kind kind = Collective::Kind::kSend;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  int64_t count = 0;
  int peer = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
};

absl::Status IssueCopies(absl::Span<const DeviceCopy> copies, cudaStream_t stream);
// Neither the communicator nor the stream may be used until the communicator's state is success.
absl::Status IssueCalls(absl::Span<const NcclCall> calls, ncclComm_t communicator,
                        cudaStream_t stream);

}  // namespace pipeshard::cuda
