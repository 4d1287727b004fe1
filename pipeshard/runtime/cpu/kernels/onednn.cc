#include "pipeshard/runtime/cpu/kernels/onednn.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace pipeshard::cpu {
namespace {

// A factor as BLAS describes it.
struct Factor {
  char order;
  int64_t leading;
};

// A dimension of size 1 may have any stride, but BLAS insists on a plausible one.
Factor Describe(const Matrix<float>& matrix, int64_t rows, int64_t columns) {
  if ((columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride >= columns)) {
    return {'N', rows == 1 ? columns : matrix.row_stride};
  }
  return {'T', std::max(matrix.column_stride, rows)};
}

}  // namespace

absl::Status MultiplyWithOneDnn(const Product& product) {
  const Factor a = Describe(product.a, product.rows, product.depth);
  const Factor b = Describe(product.b, product.depth, product.columns);
  const dnnl_status_t status = dnnl_sgemm(
      a.order, b.order, product.rows, product.columns, product.depth, 1, product.a.data, a.leading,
      product.b.data, b.leading, product.accumulate ? 1 : 0, product.c.data, product.c.row_stride);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) {
    return absl::ResourceExhaustedError("no memory is left for a matrix product");
  }
  return absl::InternalError(absl::StrCat("a matrix product failed with oneDNN status ", status));
}

}  // namespace pipeshard::cpu
