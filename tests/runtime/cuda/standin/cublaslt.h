// The stand-in for cuBLASLt. cublaslt.cc has its calls and their rules, and cublaslt_product.cc
// its arithmetic.
#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <vector>

namespace pipeshard::standin {

// Column-major.
struct LtMatrix {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int32_t batches = 1;
  int64_t batch_stride = 0;

  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
  bool operator==(const LtMatrix&) const = default;
};

struct LtOperation {
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  const float* a_scale = nullptr;
  void* aux = nullptr;
  int64_t aux_leading = 0;
};

// D = alpha scale op(A) op(B) + beta C + bias, where C is laid out like D. With GELU, `aux` gets
// that sum, and D the function of it.
struct LtProduct {
  LtOperation operation;
  LtMatrix a;
  LtMatrix b;
  LtMatrix d;

  bool is_float8() const { return a.element_bytes() == 1; }
  bool has_bias() const { return (operation.epilogue & CUBLASLT_EPILOGUE_BIAS) != 0; }
  bool has_gelu() const {
    return (operation.epilogue & ~CUBLASLT_EPILOGUE_BIAS) == CUBLASLT_EPILOGUE_GELU_AUX;
  }
  cudaDataType bias_type() const { return is_float8() ? CUDA_R_16BF : d.type; }
  int64_t depth() const { return operation.transpose_a == CUBLAS_OP_T ? a.rows : a.columns; }
};

struct LtOperands {
  float alpha = 1;
  float beta = 0;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  void* d = nullptr;
};

void Multiply(const LtProduct& product, const LtOperands& operands);

// While it lives, it notes the products that its thread launches.
struct LtWatcher {
  LtWatcher();
  LtWatcher(const LtWatcher&) = delete;
  ~LtWatcher();

  std::vector<LtProduct> products;
  // The manual promises no algorithm for what it permits, so a test can withhold some.
  bool withholds_float8 = false;
  bool withholds_epilogues = false;
};

}  // namespace pipeshard::standin
