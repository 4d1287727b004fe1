// Lookups by index, and their gradient.
#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/gather.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// The rows of a table are numbered through its groups. This stands for one of another tile.
constexpr int64_t kElsewhere = -1;

// Checks the indices, and then calls `visit(row of rows[g,i,c], row of table[g or 1,n,c])` for
// each.
template <typename Visit>
absl::Status ForEachIndex(const proto::Kernel& kernel, const KernelArguments& arguments,
                          int64_t tile_begin, const Visit& visit) {
  const proto::Indexing& indexing = kernel.has_gather() ? kernel.gather() : kernel.scatter_add();
  const proto::View& rows = kernel.has_gather() ? kernel.outputs(0) : kernel.inputs(0);
  const proto::View& table = kernel.has_gather() ? kernel.inputs(0) : kernel.outputs(0);
  const proto::View& lists = kernel.inputs(1);
  const int64_t held = table.shape(1);
  const int64_t length = indexing.has_table() ? indexing.table().size() : held;
  const absl::Span<const int64_t> indices(Start<int64_t>(lists, arguments),
                                          NumElements(lists.shape()));
  for (const int64_t index : indices) {
    if (index < (indexing.wrap_negative() ? -length : 0) || index >= length) {
      return InvalidArgument("'", kernel.name(), "': index ", index, " is out of range for ",
                             length, " entries");
    }
  }
  const int64_t count = rows.shape(1);
  for (int64_t group = 0; group < rows.shape(0); ++group) {
    const int64_t* list = indices.data() + group % lists.shape(0) * count;
    const int64_t first = group % table.shape(0) * held;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t entry = (list[i] < 0 ? list[i] + length : list[i]) - tile_begin;
      visit(group * count + i, entry >= 0 && entry < held ? first + entry : kElsewhere);
    }
  }
  return absl::OkStatus();
}

absl::Status RunGather(const proto::Kernel& kernel, const KernelArguments& arguments,
                       int64_t tile_begin) {
  const proto::View& table = kernel.inputs(0);
  const proto::View& rows = kernel.outputs(0);
  const int64_t width = table.shape(2);
  const int64_t entry_bytes = width * SizeOf(ToDType(table.type()));
  const int64_t row_bytes = width * SizeOf(ToDType(rows.type()));
  auto* source = Start<std::byte>(table, arguments);
  auto* target = Start<std::byte>(rows, arguments);
  return ForEachIndex(kernel, arguments, tile_begin, [&](int64_t row, int64_t entry) HWY_ATTR {
    std::byte* to = target + row * row_bytes;
    if (entry == kElsewhere) {
      std::fill_n(to, row_bytes, std::byte{0});
      return;
    }
    std::byte* from = source + entry * entry_bytes;
    if (table.type() == rows.type()) {
      std::copy_n(from, row_bytes, to);
    } else if (table.type() == proto::BFLOAT16) {
      ConvertRow(reinterpret_cast<BFloat16*>(from), width, reinterpret_cast<float*>(to));
    } else {
      ConvertRow(reinterpret_cast<float*>(from), width, reinterpret_cast<BFloat16*>(to));
    }
  });
}

absl::Status RunScatterAdd(const proto::Kernel& kernel, const KernelArguments& arguments,
                           int64_t tile_begin) {
  const proto::View& table = kernel.outputs(0);
  const int64_t width = table.shape(2);
  const Staged updates = Staging(kernel, arguments).Input(0);
  float* sums = Start(table, arguments);
  if (!kernel.accumulate()) std::fill_n(sums, NumElements(table.shape()), 0);
  return ForEachIndex(kernel, arguments, tile_begin, [=](int64_t row, int64_t entry) HWY_ATTR {
    if (entry == kElsewhere) return;
    const float* update = updates.Read(row * width, width);
    float* sum = sums + entry * width;
    ForEachVector(width,
                  [=](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(sum), at.Load(update)), sum); });
  });
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunGather);
HWY_EXPORT(RunScatterAdd);

Prepared PrepareGather(const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(PIPESHARD_BEST_VERSION(RunGather), kernel, tile_begin);
}

Prepared PrepareScatterAdd(const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(PIPESHARD_BEST_VERSION(RunScatterAdd), kernel, tile_begin);
}

}  // namespace pipeshard::cpu
#endif
