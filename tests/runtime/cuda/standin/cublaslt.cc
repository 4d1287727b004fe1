// cuBLASLt's calls. Whatever the manual leaves to an algorithm, the one here takes in full: all of
// the workspace, and all of the alignment that the preference promises. An attribute that the back
// end does not use is refused.
#include "tests/runtime/cuda/standin/cublaslt.h"

#include <array>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/work.h"

struct cublasLtContext {
  int device = 0;
};

namespace pipeshard::standin {
namespace {

struct LtPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};  // Of A, B, C and D.
};

// What a cublasLtMatmulAlgo_t holds.
struct LtAlgorithm {
  LtPreference needs;
  uint32_t bias_alignment = 0;
  uint64_t product = 0;  // A fingerprint of the one that it was chosen for.
};
static_assert(sizeof(LtAlgorithm) <= sizeof(cublasLtMatmulAlgo_t));

thread_local LtWatcher* watcher = nullptr;

LtMatrix& Of(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<LtMatrix*>(handle); }
LtOperation& Of(cublasLtMatmulDesc_t handle) { return *reinterpret_cast<LtOperation*>(handle); }
LtPreference& Of(cublasLtMatmulPreference_t handle) {
  return *reinterpret_cast<LtPreference*>(handle);
}

template <typename Handle, typename Object>
cublasStatus_t Create(Handle* handle, const Object& object) {
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Handle>
cublasStatus_t Destroy(Handle handle) {
  delete &Of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Assign(T& attribute, const void* value, size_t bytes) {
  if (value == nullptr || bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&attribute, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Broken(absl::string_view rule) {
  Violation(absl::StrCat("cuBLASLt: ", rule));
  return CUBLAS_STATUS_INVALID_VALUE;
}

bool IsCurrent(cublasLtHandle_t handle) {
  int device = -1;
  return cudaGetDevice(&device) == cudaSuccess && device == handle->device;
}

uint32_t AlignmentOf(const void* address) {
  return std::gcd(reinterpret_cast<uintptr_t>(address), uintptr_t{256});
}

// Of each column, in each matrix of the batch.
int64_t AlignmentOf(const LtMatrix& matrix, int64_t of_start) {
  const int64_t step = std::gcd(matrix.leading, matrix.batches > 1 ? matrix.batch_stride : 0);
  return std::gcd(of_start, step * matrix.element_bytes());
}

bool IsConsistent(const LtProduct& product) {
  const auto& [operation, a, b, d] = product;
  for (const LtMatrix& matrix : {a, b, d}) {
    if (matrix.rows < 1 || matrix.columns < 1 || matrix.leading < matrix.rows ||
        matrix.batches < 1 || matrix.batches != d.batches || matrix.batch_stride < 0) {
      return false;
    }
  }
  const bool turns_a = operation.transpose_a == CUBLAS_OP_T;
  const bool turns_b = operation.transpose_b == CUBLAS_OP_T;
  return (turns_a ? a.columns : a.rows) == d.rows && (turns_b ? b.rows : b.columns) == d.columns &&
         (turns_b ? b.columns : b.rows) == product.depth() &&
         (d.batches == 1 || d.batch_stride >= d.rows) &&
         (operation.a_scale == nullptr || product.is_float8());
}

bool MeetsFloat8Rules(const LtProduct& product, const LtPreference& preference) {
  const auto& [operation, a, b, d] = product;
  const auto is_aligned = [&](const LtMatrix& matrix, int index) {
    return AlignmentOf(matrix, preference.alignments[index]) >= 16 &&
           matrix.rows * matrix.element_bytes() % 16 == 0;
  };
  return Architecture() >= 89 && b.element_bytes() == 1 &&
         (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) &&
         operation.transpose_a == CUBLAS_OP_T && operation.transpose_b == CUBLAS_OP_N &&
         is_aligned(a, 0) && is_aligned(b, 1) && is_aligned(d, 2) && is_aligned(d, 3) &&
         AlignmentOf(operation.a_scale) >= 16;
}

bool IsSupported(const LtProduct& product, const LtPreference& preference) {
  const auto& [operation, a, b, d] = product;
  for (const LtMatrix& matrix : {a, b, d}) {
    if (matrix.leading > INT32_MAX || matrix.columns > INT32_MAX) return false;
  }
  if (d.element_bytes() == 1 || d.batches > 65535 ||
      (operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT &&
       operation.epilogue != CUBLASLT_EPILOGUE_BIAS && !product.has_gelu()) ||
      (operation.pointer_mode != CUBLASLT_POINTER_MODE_HOST &&
       operation.pointer_mode != CUBLASLT_POINTER_MODE_DEVICE)) {
    return false;
  }
  if (product.has_gelu() && (operation.aux == nullptr || operation.aux_leading % 8 != 0 ||
                             operation.aux_leading < d.rows || d.batches > 1)) {
    return false;
  }
  if (product.is_float8()) return MeetsFloat8Rules(product, preference);
  return a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F);
}

bool IsWithheld(const LtProduct& product) {
  return watcher != nullptr &&
         ((watcher->withholds_float8 && product.is_float8()) ||
          (watcher->withholds_epilogues && (product.has_bias() || product.has_gelu())));
}

uint64_t Fingerprint(const LtProduct& product) {
  const LtOperation& operation = product.operation;
  std::string text = absl::StrCat(operation.transpose_a, operation.transpose_b,
                                  operation.pointer_mode, operation.epilogue);
  for (const LtMatrix& matrix : {product.a, product.b, product.d}) {
    absl::StrAppend(&text, " ", matrix.type, " ", matrix.rows, " ", matrix.columns, " ",
                    matrix.leading, " ", matrix.batches, " ", matrix.batch_stride);
  }
  return std::hash<std::string>()(text);
}

Access AccessOf(const LtMatrix& matrix, const void* data, bool writes) {
  const int64_t elements = (matrix.batches - 1) * matrix.batch_stride +
                           (matrix.columns - 1) * matrix.leading + matrix.rows;
  return {data, static_cast<size_t>(elements * matrix.element_bytes()), writes};
}

std::vector<Access> AccessesOf(const LtProduct& product, const LtOperands& operands) {
  std::vector<Access> accesses = {
      AccessOf(product.a, operands.a, false), AccessOf(product.b, operands.b, false),
      AccessOf(product.d, operands.c, false), AccessOf(product.d, operands.d, true)};
  const LtOperation& operation = product.operation;
  if (product.has_bias()) {
    accesses.push_back(AccessOf({product.bias_type(), product.d.rows, 1}, operation.bias, false));
  }
  if (product.has_gelu()) {
    const LtMatrix aux = {product.d.type, product.d.rows, product.d.columns, operation.aux_leading};
    accesses.push_back(AccessOf(aux, operation.aux, true));
  }
  if (operation.a_scale != nullptr) accesses.push_back({operation.a_scale, sizeof(float)});
  return accesses;
}

// The rule that a call breaks, or null.
const char* Objection(const LtProduct& product, const LtOperands& operands,
                      const LtAlgorithm& algorithm, Access workspace) {
  if (algorithm.product != Fingerprint(product)) return "the algorithm is for another product";
  if (workspace.bytes < algorithm.needs.workspace_bytes) return "the workspace is too small";
  if (AlignmentOf(workspace.data) < 256) return "the workspace is not aligned to 256 bytes";
  const std::array<const void*, 4> starts = {operands.a, operands.b, operands.c, operands.d};
  for (size_t i = 0; i < starts.size(); ++i) {
    if (AlignmentOf(starts[i]) < algorithm.needs.alignments[i]) {
      return "a matrix is less aligned than the preference said";
    }
  }
  if (product.has_bias() && AlignmentOf(product.operation.bias) < algorithm.bias_alignment) {
    return "the bias is less aligned than when the algorithm was chosen";
  }
  if (AlignmentOf(product.operation.aux) < 16) return "an auxiliary matrix is not aligned";
  if (AlignmentOf(product.operation.a_scale) < 16) return "a scale is not aligned to 16 bytes";
  if (product.d.type != CUDA_R_32F &&
      (algorithm.needs.reductions & ~uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) != 0) {
    return "the preference lets partial sums be rounded to the result's type";
  }
  return nullptr;
}

cublasStatus_t EnqueueProduct(const LtProduct& product, LtOperands operands, const float* alpha,
                              const float* beta, Access workspace, cudaStream_t stream) {
  std::vector<Access> accesses = AccessesOf(product, operands);
  if (workspace.bytes > 0) accesses.push_back(workspace);
  const bool are_on_device = product.operation.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE;
  if (are_on_device) {
    accesses.insert(accesses.end(), {{alpha, sizeof(float)}, {beta, sizeof(float)}});
  } else {
    operands.alpha = *alpha;
    operands.beta = *beta;
  }
  if (watcher != nullptr) watcher->products.push_back(product);
  const cudaError_t result = Enqueue(stream, "cublasLtMatmul", std::move(accesses), [=]() mutable {
    if (workspace.bytes > 0) std::memset(const_cast<void*>(workspace.data), 0xff, workspace.bytes);
    if (are_on_device) {
      operands.alpha = *alpha;
      operands.beta = *beta;
    }
    Multiply(product, operands);
  });
  return result == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace

LtWatcher::LtWatcher() { watcher = this; }
LtWatcher::~LtWatcher() { watcher = nullptr; }

// These have C's linkage, and so are the functions that cublasLt.h declares.
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return "the requested functionality is not supported";
  // The runtime's stand-in has the text of a violation.
  return cudaGetErrorString(status == CUBLAS_STATUS_INVALID_VALUE ? cudaErrorInvalidValue
                                                                  : cudaErrorLaunchFailure);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasLtContext{device};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (type != CUDA_R_32F && type != CUDA_R_16BF && type != CUDA_R_8F_E4M3 &&
      type != CUDA_R_8F_E5M2) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  return Create(layout,
                LtMatrix{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return Assign(Of(layout).batches, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return Assign(Of(layout).batch_stride, value, bytes);
    default:
      return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return Create(operation, LtOperation());
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return Assign(Of(operation).transpose_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return Assign(Of(operation).transpose_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_POINTER_MODE:
      return Assign(Of(operation).pointer_mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return Assign(Of(operation).epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return Assign(Of(operation).bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
      return Assign(Of(operation).a_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
      return Assign(Of(operation).aux, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
      return Assign(Of(operation).aux_leading, value, bytes);
    default:
      return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, LtPreference());
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Assign(Of(preference).workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Assign(Of(preference).reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return Assign(
          Of(preference).alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value,
          bytes);
    default:
      return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  if (!IsCurrent(handle)) return Broken("the handle's device is not current");
  const LtProduct product = {Of(operation), Of(a), Of(b), Of(d)};
  if (wanted < 1 || !IsConsistent(product)) return Broken("the matrices do not fit together");
  *found = 0;
  if (Of(c) != Of(d) || !IsSupported(product, Of(preference))) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (IsWithheld(product)) return CUBLAS_STATUS_SUCCESS;
  const LtAlgorithm algorithm = {Of(preference), AlignmentOf(product.operation.bias),
                                 Fingerprint(product)};
  results[0] = {.workspaceSize = algorithm.needs.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(&results[0].algo, &algorithm, sizeof(algorithm));
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  if (!IsCurrent(handle)) return Broken("the handle's device is not current");
  if (chosen == nullptr || Of(c_layout) != Of(d_layout)) return CUBLAS_STATUS_NOT_SUPPORTED;
  LtAlgorithm algorithm;
  std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof(algorithm));
  const LtProduct product = {Of(operation), Of(a_layout), Of(b_layout), Of(d_layout)};
  const LtOperands operands = {.a = a, .b = b, .c = c, .d = d};
  const Access room = {workspace, workspace_bytes, /*writes=*/true};
  if (const char* rule = Objection(product, operands, algorithm, room)) return Broken(rule);
  return EnqueueProduct(product, operands, static_cast<const float*>(alpha),
                        static_cast<const float*>(beta), room, stream);
}

}  // extern "C"

}  // namespace pipeshard::standin
