#include "tests/runtime/cuda/standin/cudnn_objects.h"

#include <algorithm>
#include <cstring>

namespace pipeshard::standin {
namespace {

constexpr uintptr_t kVectorBytes = 16;

cudnnStatus_t SetTensor(cudnnTensorStruct& tensor, cudnnTensorFormat_t format, cudnnDataType_t type,
                        const cudnnTensorStruct& sizes) {
  if (std::min({sizes.n, sizes.c, sizes.sides[0], sizes.sides[1]}) <= 0) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (format != CUDNN_TENSOR_NCHW || type != CUDNN_DATA_FLOAT || sizes.size() > INT32_MAX) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  tensor = sizes;
  return CUDNN_STATUS_SUCCESS;
}

bool Overlap(const Access& a, const Access& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data);
  const auto second = reinterpret_cast<uintptr_t>(b.data);
  return first < second + b.bytes && second < first + a.bytes;
}

bool AreAlignedAndApart(const std::vector<Access>& accesses) {
  return std::ranges::all_of(accesses, [&](const Access& one) {
    return one.data != nullptr && reinterpret_cast<uintptr_t>(one.data) % kVectorBytes == 0 &&
           std::ranges::none_of(accesses, [&](const Access& other) {
             return &one != &other && one.writes && Overlap(one, other);
           });
  });
}

}  // namespace

bool CudnnWindow::Fits(const cudnnTensorStruct& x, std::array<int, 2> size,
                       const cudnnTensorStruct& y) const {
  const auto fits = [&](int dim) {
    const int travel = x.sides[dim] + 2 * pads[dim] - ((size[dim] - 1) * dilations[dim] + 1);
    return strides[dim] > 0 && travel >= 0 && y.sides[dim] == travel / strides[dim] + 1;
  };
  return x.n > 0 && x.n == y.n && fits(0) && fits(1);
}

Access Reading(const cudnnTensorStruct& tensor, const void* data) {
  return {data, tensor.size() * sizeof(float)};
}

cudnnStatus_t EnqueueCudnn(cudnnHandle_t handle, const char* name, std::vector<Access> accesses,
                           const void* alpha, const void* beta, const cudnnTensorStruct& tensor,
                           void* result, std::function<void(double* sums)> sum) {
  int device = -1;
  if (cudaGetDevice(&device) != cudaSuccess || device != handle->device) {
    Violation(std::string(name) + " got the handle of another device");
    return CUDNN_STATUS_EXECUTION_FAILED;
  }
  std::erase_if(accesses, [](const Access& access) { return access.bytes == 0; });
  const std::vector<Access> others = accesses;
  accesses.push_back({result, tensor.size() * sizeof(float), true});
  if (!AreAlignedAndApart(accesses)) return CUDNN_STATUS_BAD_PARAM;
  const auto run = [others, sum = std::move(sum), size = tensor.size(),
                    target = static_cast<float*>(result), scale = *static_cast<const float*>(alpha),
                    kept = *static_cast<const float*>(beta)] {
    for (const Access& other : others) {
      if (other.writes) std::memset(const_cast<void*>(other.data), 0xff, other.bytes);
    }
    std::vector<double> sums(size);
    sum(sums.data());
    for (int64_t i = 0; i < size; ++i) {
      target[i] = static_cast<float>(scale * sums[i] + (kept == 0 ? 0 : kept * target[i]));
    }
  };
  return Enqueue(handle->stream, name, std::move(accesses), run) == cudaSuccess
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED;
}

}  // namespace pipeshard::standin

const char* cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_BAD_PARAM) return "CUDNN_STATUS_BAD_PARAM";
  if (status == CUDNN_STATUS_NOT_SUPPORTED) return "CUDNN_STATUS_NOT_SUPPORTED";
  return cudaGetErrorString(cudaErrorLaunchFailure);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return CUDNN_STATUS_NOT_INITIALIZED;
  *handle = new cudnnContext{device};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  *tensor = new cudnnTensorStruct;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  delete tensor;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return pipeshard::standin::SetTensor(*tensor, format, type, {n, c, {h, w}});
}

cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) {
  *filter = new cudnnFilterStruct;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) {
  delete filter;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return pipeshard::standin::SetTensor(*filter, format, type, {k, c, {h, w}});
}
