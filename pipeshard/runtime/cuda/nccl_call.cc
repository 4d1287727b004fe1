#include "pipeshard/runtime/cuda/nccl_call.h"

#include <algorithm>
#include <limits>

#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {
namespace {

using enum Collective::Kind;

constexpr int64_t kMostPitch = std::numeric_limits<int32_t>::max();

absl::Status IssueCall(const NcclCall& call, ncclComm_t communicator, cudaStream_t stream) {
  const auto& [kind, input, output, count, peer, type, op] = call;
  if (kind == kSend) {
    CUDA_TRY(ncclSend, input, count, type, peer, communicator, stream);
  } else if (kind == kReceive) {
    CUDA_TRY(ncclRecv, output, count, type, peer, communicator, stream);
  } else if (kind == kBroadcast) {
    CUDA_TRY(ncclBroadcast, input, output, count, type, peer, communicator, stream);
  } else if (kind == kReduce) {
    CUDA_TRY(ncclReduce, input, output, count, type, op, peer, communicator, stream);
  } else if (kind == kAllReduce) {
    CUDA_TRY(ncclAllReduce, input, output, count, type, op, communicator, stream);
  } else if (kind == kAllGather) {
    CUDA_TRY(ncclAllGather, input, output, count, type, communicator, stream);
  } else {
    CUDA_TRY(ncclReduceScatter, input, output, count, type, op, communicator, stream);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Check(ncclResult_t result, absl::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const absl::string_view detail = ncclGetLastError(nullptr);
  const bool is_remote = result == ncclRemoteError || result == ncclSystemError;
  return {is_remote ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrCat(call, " failed: ", ncclGetErrorString(result), detail.empty() ? "" : ": ",
                       detail)};
}

absl::Status IssueCopies(absl::Span<const DeviceCopy> copies, cudaStream_t stream) {
  for (const auto& [source, target, bytes, rows, source_stride, target_stride] : copies) {
    if (rows > 1 && std::min(source_stride, target_stride) >= bytes &&
        std::max(source_stride, target_stride) <= kMostPitch) {
      CUDA_TRY(cudaMemcpy2DAsync, target, target_stride, source, source_stride, bytes, rows,
               cudaMemcpyDeviceToDevice, stream);
      continue;
    }
    for (int64_t row = 0; row < rows; ++row) {
      CUDA_TRY(cudaMemcpyAsync, target + row * target_stride, source + row * source_stride, bytes,
               cudaMemcpyDeviceToDevice, stream);
    }
  }
  return absl::OkStatus();
}

absl::Status IssueCalls(absl::Span<const NcclCall> calls, ncclComm_t communicator,
                        cudaStream_t stream) {
  CUDA_TRY(ncclGroupStart);
  absl::Status status;
  for (const NcclCall& call : calls) {
    if (status.ok()) status = IssueCall(call, communicator, stream);
  }
  // Also after an error, since the thread would stay in the group.
  status.Update(Check(ncclGroupEnd(), "ncclGroupEnd"));
  return status;
}

}  // namespace pipeshard::cuda
