// Matrix products, through oneDNN. No other file includes its header.
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/tiling.h"

namespace pipeshard::cpu {
namespace {

// The last two dimensions of a view, as BLAS describes them.
struct Factor {
  explicit Factor(const proto::View& view) {
    const int last = view.shape_size() - 1;
    const int64_t rows = view.shape(last - 1);
    const int64_t columns = view.shape(last);
    const bool is_row_major = (columns <= 1 || view.strides(last) == 1) &&
                              (rows <= 1 || view.strides(last - 1) >= columns);
    order = is_row_major ? 'N' : 'T';
    leading = is_row_major ? std::max(view.strides(last - 1), columns)
                           : std::max(view.strides(last), rows);
  }

  char order;
  int64_t leading;
};

absl::Status RunMatMul(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& left = kernel.inputs(0);
  const proto::View& right = kernel.inputs(1);
  const proto::View& result = kernel.outputs(0);
  const int rank = result.shape_size();
  const auto batches = absl::MakeConstSpan(result.shape()).first(rank - 2);
  const int64_t m = result.shape(rank - 2);
  const int64_t n = result.shape(rank - 1);
  const int64_t k = left.shape(rank - 1);
  float* c = Start(result, arguments);
  if (k == 0) {
    if (!kernel.accumulate()) std::fill_n(c, NumElements(result.shape()), 0);
    return absl::OkStatus();
  }
  const Factor a(left);
  const Factor b(right);
  for (int64_t batch = 0; batch < NumElements(batches); ++batch) {
    const dnnl_status_t status =
        dnnl_sgemm(a.order, b.order, m, n, k, 1,
                   Start(left, arguments) + PositionOf(batch, batches, left.strides()), a.leading,
                   Start(right, arguments) + PositionOf(batch, batches, right.strides()), b.leading,
                   kernel.accumulate() ? 1 : 0, c + batch * m * n, n);
    if (status != dnnl_success) {
      return absl::InternalError(
          absl::StrCat("'", kernel.name(), "': oneDNN failed with status ", status));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Prepared PrepareMatMul(const proto::Kernel& kernel) { return Calling(RunMatMul, kernel); }

}  // namespace pipeshard::cpu
