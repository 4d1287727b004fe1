// Operations as cuDNN's graph interface takes them, and the plan that it compiles for them.
#pragma once

#include <cudnn.h>

#include <memory>
#include <optional>
#include <vector>

#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cuda/kernels/cudnn/handle.h"

namespace pipeshard::cuda {

// Any object of that interface.
using CudnnDescriptor = std::shared_ptr<void>;

struct CudnnTensor {
  Shape shape;
  Shape strides;
  CudnnDescriptor descriptor;
  CudnnDescriptor offsets;  // If it is ragged.
};

// Tensors that give each example's matrices smaller sizes than their shapes.
struct CudnnProductSizes {
  std::optional<CudnnTensor> rows = {};
  std::optional<CudnnTensor> columns = {};
  std::optional<CudnnTensor> depth = {};
};

// The sizes or strides of a transpose.
inline Shape Swapped(Shape values) {
  std::swap(values.rbegin()[0], values.rbegin()[1]);
  return values;
}

class CudnnPlan {
 public:
  // `addresses` has one for each tensor from CudnnGraph::Stored, in the order of those calls.
  absl::Status Launch(std::vector<void*> addresses, void* workspace, cudaStream_t stream) const;

 private:
  friend class CudnnGraph;

  cudnnHandle_t handle_ = nullptr;
  CudnnDescriptor plan_;
  std::vector<CudnnDescriptor> parts_;  // What the plan was made of.
  std::vector<int64_t> stored_ids_;
  std::vector<int64_t> scalar_ids_;
  std::vector<float> scalars_;
};

// All arithmetic is in float32. The first error is kept for Compile.
class CudnnGraph {
 public:
  // A tensor in memory that is aligned to 16 bytes, and one that exists only inside a kernel.
  // `offsets` has the element at which each example begins, and then the end of the last.
  CudnnTensor Stored(const Shape& shape, const Shape& strides, cudnnDataType_t type,
                     const CudnnDescriptor& offsets = nullptr);
  CudnnTensor Virtual(const Shape& shape, cudnnDataType_t type = CUDNN_DATA_FLOAT);
  CudnnTensor Scalar(float value);

  // Each of these gives `result`. Without one, it is virtual, with the first operand's shape.
  CudnnTensor Apply(cudnnPointwiseMode_t mode, const std::vector<CudnnTensor>& operands);
  CudnnTensor Apply(cudnnPointwiseMode_t mode, const std::vector<CudnnTensor>& operands,
                    const CudnnTensor& result);
  CudnnTensor Multiply(const CudnnTensor& a, const CudnnTensor& b, const CudnnTensor& result,
                       const CudnnProductSizes& sizes);
  CudnnTensor Reduce(cudnnReduceTensorOp_t kind, const CudnnTensor& x, const CudnnTensor& result);

  // Both give a virtual tensor: x with its last two axes swapped, and each element's index.
  CudnnTensor Transpose(const CudnnTensor& x, cudnnDataType_t type);
  CudnnTensor IndexAlong(int64_t axis, const CudnnTensor& x);

  // Takes the first of the engines that cuDNN suggests, whose workspace is small enough.
  absl::StatusOr<CudnnPlan> Compile(cudnnHandle_t handle, int64_t most_workspace_bytes) &&;

 private:
  enum class Home { kMemory, kKernel, kArgument };

  CudnnTensor Tensor(const Shape& shape, const Shape& strides, cudnnDataType_t type, Home home,
                     const CudnnDescriptor& offsets = nullptr);
  void AddPointwise(const CudnnDescriptor& function, const std::vector<CudnnTensor>& operands,
                    const CudnnTensor& result);
  CudnnDescriptor Keep(absl::StatusOr<CudnnDescriptor> made);

  CudnnPlan plan_;
  std::vector<CudnnDescriptor> operations_;
  int64_t last_id_ = 0;
  absl::Status status_;
};

}  // namespace pipeshard::cuda
