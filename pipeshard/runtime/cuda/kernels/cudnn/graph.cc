#include "pipeshard/runtime/cuda/kernels/cudnn/graph.h"

#include <array>

namespace pipeshard::cuda {
namespace {

constexpr int64_t kTensorAlignment = 16;
constexpr int64_t kMostEngines = 8;

// Sets the attributes of a new descriptor one by one.
class Describer {
 public:
  explicit Describer(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    status_ = Check(cudnnBackendCreateDescriptor(type, &created), "cudnnBackendCreateDescriptor");
    if (status_.ok()) descriptor_.reset(created, cudnnBackendDestroyDescriptor);
  }

  template <typename T>
  Describer& SetAll(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    const std::vector<T>& values) {
    return SetArray(name, type, std::ssize(values), values.data());
  }

  template <typename T>
  Describer& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return SetArray(name, type, 1, &value);
  }

  Describer& Set(cudnnBackendAttributeName_t name, const CudnnDescriptor& other) {
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.get());
  }

  absl::StatusOr<CudnnDescriptor> Unfinished() const {
    RETURN_IF_ERROR(status_);
    return descriptor_;
  }

  absl::StatusOr<CudnnDescriptor> Finish() const {
    RETURN_IF_ERROR(status_);
    CUDA_TRY(cudnnBackendFinalize, descriptor_.get());
    return descriptor_;
  }

 private:
  Describer& SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                      int64_t count, const void* values) {
    if (status_.ok()) {
      status_ = Check(cudnnBackendSetAttribute(descriptor_.get(), name, type, count, values),
                      absl::StrCat("setting cuDNN's attribute ", name));
    }
    return *this;
  }

  CudnnDescriptor descriptor_;
  absl::Status status_;
};

std::vector<void*> HandlesOf(const std::vector<CudnnDescriptor>& descriptors) {
  std::vector<void*> handles;
  handles.reserve(descriptors.size());
  for (const CudnnDescriptor& descriptor : descriptors) handles.push_back(descriptor.get());
  return handles;
}

Describer PointwiseFunction(cudnnPointwiseMode_t mode) {
  const bool is_test = mode == CUDNN_POINTWISE_CMP_GE || mode == CUDNN_POINTWISE_CMP_LT ||
                       mode == CUDNN_POINTWISE_LOGICAL_AND;
  Describer function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  return function.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
           is_test ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT);
}

// The best first.
absl::StatusOr<std::vector<CudnnDescriptor>> SuggestEngines(const CudnnDescriptor& graph) {
  ASSIGN_OR_RETURN(const CudnnDescriptor heuristics,
                   Describer(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                       .Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                       .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A)
                       .Finish());
  std::vector<CudnnDescriptor> engines(kMostEngines);
  for (CudnnDescriptor& engine : engines) {
    ASSIGN_OR_RETURN(engine, Describer(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).Unfinished());
  }
  int64_t count = 0;
  CUDA_TRY(cudnnBackendGetAttribute, heuristics.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
           CUDNN_TYPE_BACKEND_DESCRIPTOR, kMostEngines, &count, HandlesOf(engines).data());
  engines.resize(std::min(count, kMostEngines));
  return engines;
}

absl::StatusOr<CudnnDescriptor> CompileEngine(cudnnHandle_t handle, const CudnnDescriptor& engine,
                                              int64_t most_workspace_bytes) {
  ASSIGN_OR_RETURN(CudnnDescriptor plan,
                   Describer(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                       .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
                       .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine)
                       .Finish());
  int64_t bytes = 0;
  CUDA_TRY(cudnnBackendGetAttribute, plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
           CUDNN_TYPE_INT64, 1, /*elementCount=*/nullptr, &bytes);
  if (bytes <= most_workspace_bytes) return plan;
  return absl::UnimplementedError("cuDNN needs more workspace than a plan has");
}

}  // namespace

absl::Status CudnnPlan::Launch(std::vector<void*> addresses, void* workspace,
                               cudaStream_t stream) const {
  std::vector<int64_t> ids = stored_ids_;
  ids.insert(ids.end(), scalar_ids_.begin(), scalar_ids_.end());
  for (const float& scalar : scalars_) addresses.push_back(const_cast<float*>(&scalar));
  ASSIGN_OR_RETURN(
      const CudnnDescriptor arguments,
      Describer(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .SetAll(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
          .SetAll(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids)
          .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
          .Finish());
  CUDA_TRY(cudnnSetStream, handle_, stream);
  CUDA_TRY(cudnnBackendExecute, handle_, plan_.get(), arguments.get());
  return absl::OkStatus();
}

CudnnDescriptor CudnnGraph::Keep(absl::StatusOr<CudnnDescriptor> made) {
  status_.Update(made.status());
  return plan_.parts_.emplace_back(std::move(made).value_or(nullptr));
}

CudnnTensor CudnnGraph::Tensor(const Shape& shape, const Shape& strides, cudnnDataType_t type,
                               Home home, const CudnnDescriptor& offsets) {
  Describer tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .SetAll(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape)
      .SetAll(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, ++last_id_)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kTensorAlignment)
      .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, home == Home::kKernel)
      .Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, home == Home::kArgument);
  if (offsets != nullptr) tensor.Set(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, offsets);
  return {shape, strides, Keep(tensor.Finish()), offsets};
}

CudnnTensor CudnnGraph::Stored(const Shape& shape, const Shape& strides, cudnnDataType_t type,
                               const CudnnDescriptor& offsets) {
  plan_.stored_ids_.push_back(last_id_ + 1);
  return Tensor(shape, strides, type, Home::kMemory, offsets);
}

CudnnTensor CudnnGraph::Virtual(const Shape& shape, cudnnDataType_t type) {
  return Tensor(shape, DenseStrides(shape), type, Home::kKernel);
}

CudnnTensor CudnnGraph::Scalar(float value) {
  plan_.scalar_ids_.push_back(last_id_ + 1);
  plan_.scalars_.push_back(value);
  return Tensor({1, 1, 1, 1}, {1, 1, 1, 1}, CUDNN_DATA_FLOAT, Home::kArgument);
}

void CudnnGraph::AddPointwise(const CudnnDescriptor& function,
                              const std::vector<CudnnTensor>& operands, const CudnnTensor& result) {
  constexpr std::array kOperands = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Describer operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function)
      .Set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor);
  for (size_t i = 0; i < operands.size(); ++i)
    operation.Set(kOperands.at(i), operands[i].descriptor);
  operations_.push_back(Keep(operation.Finish()));
}

CudnnTensor CudnnGraph::Apply(cudnnPointwiseMode_t mode, const std::vector<CudnnTensor>& operands) {
  return Apply(mode, operands, Virtual(operands[0].shape));
}

CudnnTensor CudnnGraph::Apply(cudnnPointwiseMode_t mode, const std::vector<CudnnTensor>& operands,
                              const CudnnTensor& result) {
  AddPointwise(Keep(PointwiseFunction(mode).Finish()), operands, result);
  return result;
}

CudnnTensor CudnnGraph::IndexAlong(int64_t axis, const CudnnTensor& x) {
  CudnnTensor result = Virtual(x.shape, CUDNN_DATA_INT32);
  AddPointwise(Keep(PointwiseFunction(CUDNN_POINTWISE_GEN_INDEX)
                        .Set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis)
                        .Finish()),
               {x}, result);
  return result;
}

CudnnTensor CudnnGraph::Multiply(const CudnnTensor& a, const CudnnTensor& b,
                                 const CudnnTensor& result, const CudnnProductSizes& sizes) {
  const CudnnDescriptor product =
      Keep(Describer(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
               .Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
               .Finish());
  Describer operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
  operation.Set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_DESC, product);
  for (const auto& [name, size] :
       {std::pair(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, sizes.rows),
        std::pair(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, sizes.columns),
        std::pair(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, sizes.depth)}) {
    if (size) operation.Set(name, size->descriptor);
  }
  operations_.push_back(Keep(operation.Finish()));
  return result;
}

CudnnTensor CudnnGraph::Reduce(cudnnReduceTensorOp_t kind, const CudnnTensor& x,
                               const CudnnTensor& result) {
  const CudnnDescriptor reduction =
      Keep(Describer(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
               .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
               .Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, kind)
               .Finish());
  operations_.push_back(Keep(Describer(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                                 .Set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
                                 .Set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
                                 .Set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor)
                                 .Finish()));
  return result;
}

CudnnTensor CudnnGraph::Transpose(const CudnnTensor& x, cudnnDataType_t type) {
  CudnnTensor result = Tensor(Swapped(x.shape), Swapped(x.strides), type, Home::kKernel, x.offsets);
  operations_.push_back(Keep(Describer(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
                                 .Set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor)
                                 .Set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result.descriptor)
                                 .Finish()));
  return result;
}

absl::StatusOr<CudnnPlan> CudnnGraph::Compile(cudnnHandle_t handle,
                                              int64_t most_workspace_bytes) && {
  const CudnnDescriptor graph =
      Keep(Describer(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
               .SetAll(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                       HandlesOf(operations_))
               .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
               .Finish());
  RETURN_IF_ERROR(status_);
  ASSIGN_OR_RETURN(const std::vector<CudnnDescriptor> engines, SuggestEngines(graph));
  absl::StatusOr<CudnnDescriptor> compiled = absl::UnimplementedError("cuDNN has no engine for it");
  for (const CudnnDescriptor& engine : engines) {
    compiled = CompileEngine(handle, Keep(engine), most_workspace_bytes);
    if (compiled.ok()) break;
  }
  ASSIGN_OR_RETURN(plan_.plan_, std::move(compiled));
  plan_.handle_ = handle;
  return std::move(plan_);
}

}  // namespace pipeshard::cuda
