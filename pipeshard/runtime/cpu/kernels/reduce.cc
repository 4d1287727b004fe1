// Reductions and running sums.
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/reduce.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// A matrix [rows,columns] that begins at element `first` of x.
struct Slab {
  const float* Read(int64_t offset, int64_t count) const { return x.Read(first + offset, count); }

  Staged x;
  int64_t first;
  int64_t rows;
  int64_t columns;
};

// Sums `term(x)` over the one column.
template <typename Term>
HWY_INLINE double SumColumn(const Slab& slab, const Term& term) {
  double sum = 0;
  for (int64_t row = 0; row < slab.rows; row += kStagingBlock) {
    const int64_t count = std::min(kStagingBlock, slab.rows - row);
    const float* x = slab.Read(row, count);
    sum += SumOver(count, [=](auto at) HWY_ATTR { return term(at.Load(x)); });
  }
  return sum;
}

// Sums `term(x)` over the rows.
template <typename Term>
HWY_INLINE void SumRows(const Slab& slab, bool accumulate, float* sums, const Term& term) {
  if (slab.columns == 1) {
    const double sum = SumColumn(slab, term);
    *sums = static_cast<float>(accumulate ? *sums + sum : sum);
    return;
  }
  const auto terms_of = [=](int64_t row, int64_t column, int64_t count) HWY_ATTR {
    const float* x = slab.Read(row * slab.columns + column, count);
    return [=](auto at) HWY_ATTR { return term(at.Load(x)); };
  };
  SumColumns<kStagingBlock>(slab.rows, slab.columns, accumulate, sums, terms_of);
}

void MaxRows(Slab slab, float* largest) {
  std::fill_n(largest, slab.columns, -kInfinity);
  if (slab.columns == 1) {
    for (int64_t row = 0; row < slab.rows; row += kStagingBlock) {
      const int64_t count = std::min(kStagingBlock, slab.rows - row);
      const Vector next = Splat(LargestOf(slab.Read(row, count), count));
      *largest = hn::GetLane(MaxOrNan(Splat(*largest), next));
    }
    return;
  }
  for (int64_t row = 0; row < slab.rows; ++row) {
    const float* x = slab.Read(row * slab.columns, slab.columns);
    ForEachVector(slab.columns, [=](auto at) HWY_ATTR {
      at.Store(MaxOrNan(at.Load(largest), at.Load(x)), largest);
    });
  }
}

void MaxAbsRows(Slab slab, bool accumulate, float* largest) {
  if (!accumulate) std::fill_n(largest, slab.columns, 0.0F);
  if (slab.columns == 1) {
    // Without its sign, a float orders as an integer does, with NaN above all others.
    const hn::RebindToSigned<Floats> integers;
    auto lanes = hn::BitCast(integers, hn::Abs(Splat(*largest)));
    for (int64_t row = 0; row < slab.rows; row += kStagingBlock) {
      const int64_t count = std::min(kStagingBlock, slab.rows - row);
      const float* x = slab.Read(row, count);
      ForEachVector(count, [&](auto at) HWY_ATTR {
        lanes = hn::Max(lanes, hn::BitCast(integers, hn::Abs(at.Pad(at.Load(x), 0))));
      });
    }
    *largest = hn::GetLane(hn::BitCast(Floats(), hn::MaxOfLanes(integers, lanes)));
    return;
  }
  for (int64_t row = 0; row < slab.rows; ++row) {
    const float* x = slab.Read(row * slab.columns, slab.columns);
    ForEachVector(slab.columns, [=](auto at) HWY_ATTR {
      at.Store(MaxOrNan(at.Load(largest), hn::Abs(at.Load(x))), largest);
    });
  }
}

void RunReduce(const proto::Kernel& kernel, const KernelArguments& arguments) {
  Staging staging(kernel, arguments);
  const Staged x = staging.Input(0);
  const Staged results = staging.Output(0);
  const int64_t rows = kernel.inputs(0).shape(1);
  const int64_t columns = kernel.inputs(0).shape(2);
  for (int64_t outer = 0; outer < kernel.inputs(0).shape(0); ++outer) {
    const Slab slab = {x, outer * rows * columns, rows, columns};
    float* result = results.Draft(outer * columns);
    if (kernel.reduce().kind() == proto::Reduce::MAX) {
      MaxRows(slab, result);
    } else if (kernel.reduce().kind() == proto::Reduce::MAX_ABS) {
      MaxAbsRows(slab, kernel.accumulate(), result);
    } else if (kernel.reduce().kind() == proto::Reduce::SUM) {
      SumRows(slab, kernel.accumulate(), result, [](Vector v) HWY_ATTR { return v; });
    } else {
      SumRows(slab, kernel.accumulate(), result, [](Vector v) HWY_ATTR { return hn::Mul(v, v); });
    }
    results.Commit(outer * columns, columns);
  }
}

template <typename Element, typename Total>
HWY_INLINE void AddToTotals(const Element* x, int64_t width, Total* totals, Element* sums) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    totals[i] += x[i];
    sums[i] = static_cast<Element>(totals[i]);
  }
}

// Calls `add(first element, width, totals)` for each row of each strip of columns, in order.
template <typename Total, typename Add>
void ScanWith(const proto::Kernel& kernel, const Add& add) {
  const proto::View& input = kernel.inputs(0);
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
        add((outer * rows + (reverse ? rows - 1 - row : row)) * columns + column, width,
            totals.data());
      }
    }
  }
}

void RunScan(const proto::Kernel& kernel, const KernelArguments& arguments) {
  if (kernel.inputs(0).type() == proto::INT64) {
    // Unsigned, so that overflow wraps.
    const uint64_t* x = Start<uint64_t>(kernel.inputs(0), arguments);
    auto* sums = Start<uint64_t>(kernel.outputs(0), arguments);
    ScanWith<uint64_t>(kernel, [=](int64_t first, int64_t width, uint64_t* totals) HWY_ATTR {
      AddToTotals(x + first, width, totals, sums + first);
    });
    return;
  }
  Staging staging(kernel, arguments);
  const Staged x = staging.Input(0);
  const Staged sums = staging.Output(0);
  ScanWith<double>(kernel, [=](int64_t first, int64_t width, double* totals) HWY_ATTR {
    AddToTotals(x.Read(first, width), width, totals, sums.Draft(first));
    sums.Commit(first, width);
  });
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
