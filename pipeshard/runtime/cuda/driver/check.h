#pragma once

#include <cuda_runtime_api.h>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/status.h"

// CUDA 13 has given the plain names to the forms that take the data of a graph's edges.
#if CUDART_VERSION < 13000
#define cudaGraphAddNode cudaGraphAddNode_v2
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace pipeshard::cuda {

// Each library's header of ours adds an overload for its own result type.
inline absl::Status Check(cudaError_t result, absl::string_view call) {
  if (result == cudaSuccess) return absl::OkStatus();
  return {result == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                              : absl::StatusCode::kInternal,
          absl::StrCat(call, " failed: ", cudaGetErrorString(result))};
}

}  // namespace pipeshard::cuda

// Calls a function of one of NVIDIA's libraries, and returns its error under its name.
#define CUDA_TRY(function, ...) \
  RETURN_IF_ERROR(::pipeshard::cuda::Check(function(__VA_ARGS__), #function))
