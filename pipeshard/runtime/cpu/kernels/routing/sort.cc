// The places of the first elements of each sorted row.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"

namespace pipeshard::cpu {
namespace {

bool IsBelow(int64_t a, int64_t b) { return a < b; }
bool IsBelow(float a, float b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

template <typename T>
void SortRow(const T* row, bool descending, absl::Span<int64_t> order, absl::Span<int64_t> first) {
  const auto comes_before = [&](int64_t i, int64_t j) {
    if (IsBelow(row[i], row[j])) return !descending;
    return IsBelow(row[j], row[i]) ? descending : i < j;
  };
  std::iota(order.begin(), order.end(), 0);
  if (2 * first.size() > order.size()) {
    std::sort(order.begin(), order.end(), comes_before);
  } else {
    std::partial_sort(order.begin(), order.begin() + first.size(), order.end(), comes_before);
  }
  std::copy_n(order.begin(), first.size(), first.begin());
}

void RunSort(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& x = kernel.inputs(0);
  const int64_t width = x.shape(1);
  const int64_t count = kernel.outputs(0).shape(1);
  const bool descending = kernel.sort().descending();
  const Staged floats = Staging(kernel, arguments).Input(0);
  const absl::Span<int64_t> order(reinterpret_cast<int64_t*>(arguments.scratch + StagingBytes(x)),
                                  width);
  for (int64_t row = 0; row < x.shape(0); ++row) {
    const absl::Span<int64_t> first(Start<int64_t>(kernel.outputs(0), arguments) + row * count,
                                    count);
    if (x.type() == proto::INT64) {
      SortRow(Start<int64_t>(x, arguments) + row * width, descending, order, first);
    } else {
      SortRow(floats.Read(row * width, width), descending, order, first);
    }
  }
}

}  // namespace

Prepared PrepareSort(const proto::Kernel& kernel) { return Calling(RunSort, kernel); }

}  // namespace pipeshard::cpu
