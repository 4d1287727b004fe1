// Reductions and running sums.
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/reduce.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Sums `term(x)` over the rows of x[rows,columns].
template <typename Term>
void SumRows(const float* x, int64_t rows, int64_t columns, bool accumulate, float* sums,
             const Term& term) {
  if (columns == 1) {
    const double sum = SumOver(rows, [&](auto at) HWY_ATTR { return term(at.Load(x)); });
    *sums = static_cast<float>(accumulate ? *sums + sum : sum);
    return;
  }
  SumColumns(rows, columns, accumulate, sums, [&](int64_t row, int64_t column, auto at) HWY_ATTR {
    return term(at.Load(x + row * columns + column));
  });
}

void MaxRows(const float* x, int64_t rows, int64_t columns, float* largest) {
  if (columns == 1) {
    *largest = LargestOf(x, rows);
    return;
  }
  std::fill_n(largest, columns, -kInfinity);
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(columns, [&](auto at) HWY_ATTR {
      at.Store(MaxOrNan(at.Load(largest), at.Load(x + row * columns)), largest);
    });
  }
}

void RunReduce(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& input = kernel.inputs(0);
  const int64_t rows = input.shape(1);
  const int64_t columns = input.shape(2);
  for (int64_t outer = 0; outer < input.shape(0); ++outer) {
    const float* x = Start(input, arguments) + outer * rows * columns;
    float* result = Start(kernel.outputs(0), arguments) + outer * columns;
    if (kernel.reduce().kind() == proto::Reduce::MAX) {
      MaxRows(x, rows, columns, result);
    } else if (kernel.reduce().kind() == proto::Reduce::SUM) {
      SumRows(x, rows, columns, kernel.accumulate(), result, [](Vector v) HWY_ATTR { return v; });
    } else {
      SumRows(x, rows, columns, kernel.accumulate(), result,
              [](Vector v) HWY_ATTR { return hn::Mul(v, v); });
    }
  }
}

template <typename Element, typename Total>
void ScanWith(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& input = kernel.inputs(0);
  const Element* x = Start<Element>(input, arguments);
  auto* sums = Start<Element>(kernel.outputs(0), arguments);
  const int64_t rows = input.shape(1);
  const int64_t columns = input.shape(2);
  const bool reverse = kernel.scan().reverse();
  constexpr int64_t kStrip = 256;
  std::array<Total, kStrip> totals;
  for (int64_t outer = 0; outer < input.shape(0); ++outer) {
    for (int64_t column = 0; column < columns; column += kStrip) {
      const int64_t width = std::min(kStrip, columns - column);
      std::fill_n(totals.data(), width, 0);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t first = (outer * rows + (reverse ? rows - 1 - row : row)) * columns + column;
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          totals[i] += x[first + i];
          sums[first + i] = static_cast<Element>(totals[i]);
        }
      }
    }
  }
}

void RunScan(const proto::Kernel& kernel, const KernelArguments& arguments) {
  if (kernel.inputs(0).type() == proto::FLOAT32) {
    ScanWith<float, double>(kernel, arguments);
  } else {
    ScanWith<uint64_t, uint64_t>(kernel, arguments);  // Unsigned, so that overflow wraps.
  }
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunReduce);
HWY_EXPORT(RunScan);

Prepared PrepareReduce(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunReduce), kernel);
}

Prepared PrepareScan(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunScan), kernel);
}

}  // namespace pipeshard::cpu
#endif
