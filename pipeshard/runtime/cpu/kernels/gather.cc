// Lookups by index, and their gradient.
#include "pipeshard/base/status.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/gather.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

absl::Status CheckIndices(const proto::Kernel& kernel, const KernelArguments& arguments,
                          const proto::View& table, const proto::Indexing& indexing) {
  const proto::View& indices = kernel.inputs(1);
  const int64_t length = table.shape(1);
  for (const int64_t index :
       absl::MakeConstSpan(Start<int64_t>(indices, arguments), NumElements(indices.shape()))) {
    if (index < (indexing.wrap_negative() ? -length : 0) || index >= length) {
      return InvalidArgument("'", kernel.name(), "': index ", index, " is out of range for ",
                             length, " entries");
    }
  }
  return absl::OkStatus();
}

// Calls `visit(row of rows[g,i,c], row of table[g or 1,n,c])` for each of the checked indices.
template <typename Visit>
void ForEachIndex(const proto::Kernel& kernel, const KernelArguments& arguments,
                  const proto::View& rows, const proto::View& table, const Visit& visit) {
  const int64_t count = rows.shape(1);
  const int64_t length = table.shape(1);
  for (int64_t group = 0; group < rows.shape(0); ++group) {
    const int64_t* indices =
        Start<int64_t>(kernel.inputs(1), arguments) + group % kernel.inputs(1).shape(0) * count;
    const int64_t first = group % table.shape(0) * length;
    for (int64_t i = 0; i < count; ++i) {
      visit(group * count + i, first + (indices[i] < 0 ? indices[i] + length : indices[i]));
    }
  }
}

absl::Status RunGather(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& table = kernel.inputs(0);
  const proto::View& rows = kernel.outputs(0);
  RETURN_IF_ERROR(CheckIndices(kernel, arguments, table, kernel.gather()));
  const int64_t row_bytes = table.shape(2) * SizeOf(ToDType(table.type()));
  const std::byte* source = Start<std::byte>(table, arguments);
  auto* target = Start<std::byte>(rows, arguments);
  ForEachIndex(kernel, arguments, rows, table, [=](int64_t row, int64_t entry) HWY_ATTR {
    std::copy_n(source + entry * row_bytes, row_bytes, target + row * row_bytes);
  });
  return absl::OkStatus();
}

absl::Status RunScatterAdd(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& rows = kernel.inputs(0);
  const proto::View& table = kernel.outputs(0);
  RETURN_IF_ERROR(CheckIndices(kernel, arguments, table, kernel.scatter_add()));
  const int64_t width = table.shape(2);
  const float* updates = Start(rows, arguments);
  float* sums = Start(table, arguments);
  if (!kernel.accumulate()) std::fill_n(sums, NumElements(table.shape()), 0);
  ForEachIndex(kernel, arguments, rows, table, [=](int64_t row, int64_t entry) HWY_ATTR {
    float* sum = sums + entry * width;
    ForEachVector(width, [=](auto at) HWY_ATTR {
      at.Store(hn::Add(at.Load(sum), at.Load(updates + row * width)), sum);
    });
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunGather);
HWY_EXPORT(RunScatterAdd);

Prepared PrepareGather(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunGather), kernel);
}

Prepared PrepareScatterAdd(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunScatterAdd), kernel);
}

}  // namespace pipeshard::cpu
#endif
