#include "pipeshard/runtime/cpu/kernels/onednn.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

// oneDNN exports this beside dnnl_sgemm, but its headers do not declare it. Its matmul primitive,
// which they do, allocates on every call and cannot share its memory objects between threads.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" dnnl_status_t dnnl_gemm_bf16bf16f32(char transa, char transb, dnnl_dim_t m, dnnl_dim_t n,
                                               dnnl_dim_t k, float alpha,
                                               const pipeshard::BFloat16* a, dnnl_dim_t lda,
                                               const pipeshard::BFloat16* b, dnnl_dim_t ldb,
                                               float beta, float* c, dnnl_dim_t ldc);

namespace pipeshard::cpu {
namespace {

// A factor as BLAS describes it.
struct Factor {
  char order;
  int64_t leading;
};

// A dimension of size 1 may have any stride, but BLAS insists on a plausible one.
template <typename T>
Factor Describe(const Matrix<T>& matrix, int64_t rows, int64_t columns) {
  if ((columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride >= columns)) {
    return {'N', rows == 1 ? columns : matrix.row_stride};
  }
  return {'T', std::max(matrix.column_stride, rows)};
}

template <typename Gemm, typename T>
absl::Status Call(Gemm gemm, const ProductOf<Matrix<T>, Matrix<float>>& product) {
  const Factor a = Describe(product.a, product.rows, product.depth);
  const Factor b = Describe(product.b, product.depth, product.columns);
  const dnnl_status_t status = gemm(
      a.order, b.order, product.rows, product.columns, product.depth, 1, product.a.data, a.leading,
      product.b.data, b.leading, product.accumulate ? 1 : 0, product.c.data, product.c.row_stride);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) {
    return absl::ResourceExhaustedError("no memory is left for a matrix product");
  }
  return absl::InternalError(absl::StrCat("a matrix product failed with oneDNN status ", status));
}

}  // namespace

absl::Status MultiplyWithOneDnn(const Product& product) { return Call(dnnl_sgemm, product); }

bool HasBFloat16Products() {
  // A later instruction set has the bits of those that it includes.
  constexpr dnnl_cpu_isa_t kNeeded = dnnl_cpu_isa_avx512_core_bf16;
  static const bool has_them = (dnnl_get_effective_cpu_isa() & kNeeded) == kNeeded;
  return has_them;
}

absl::Status MultiplyBFloat16WithOneDnn(const ProductOf<Matrix<BFloat16>, Matrix<float>>& product) {
  return Call(dnnl_gemm_bf16bf16f32, product);
}

}  // namespace pipeshard::cpu
