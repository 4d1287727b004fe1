#include <algorithm>
#include <optional>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"

namespace pipeshard {
namespace {

// Long rows are aligned to whole lines of the cache, which costs them little.
constexpr int64_t kLineElements = 64;
constexpr int64_t kLongRow = 16 * kLineElements;

// A storage as a matrix, without gaps and with them.
struct Padding {
  Strided dense;
  Strided padded;

  std::optional<Strided> Apply(const Strided& view) const { return padded.Following(dense, view); }
};

std::optional<Padding> PaddingFor(const Strided& matrices, const Storage& storage) {
  const int64_t row = std::max(matrices.strides.rbegin()[0], matrices.strides.rbegin()[1]);
  const int64_t elements = storage.bytes / SizeOf(matrices.dtype);
  if (matrices.dtype != DType::kBFloat16 || storage.address || row < kLineElements ||
      row % kCudaRowMultiple == 0 || elements % row != 0 || elements == 0) {
    return std::nullopt;
  }
  const Strided dense = Strided::Dense({matrices.dtype, {elements / row, row}}, matrices.storage);
  Padding padding = {dense, dense};
  padding.padded.strides[0] = RoundUp(row, row < kLongRow ? kCudaRowMultiple : kLineElements);
  return padding;
}

// Whether kernel.proto lets that view have gaps after each of its rows.
bool TakesGaps(const DraftKernel& kernel, const Strided& view, int64_t row) {
  const proto::Kernel& kind = kernel.kernel;
  if (kind.has_elementwise()) return true;
  if (kind.has_matmul() && (&view == &kernel.inputs[0] || &view == &kernel.inputs[1])) return true;
  if (view.shape.size() < 2 || view.shape.back() != row) return false;
  if (kind.has_matmul()) {
    const bool has_addend = kernel.inputs.size() > 2 && kernel.inputs.back().shape.size() >= 2;
    return !has_addend && kernel.inputs[0].shape.back() > 0;
  }
  return kind.has_log_sum_exp() || kind.has_cross_entropy() || kind.has_cross_entropy_gradient();
}

template <typename Visit>
void ForEachDraftView(std::deque<DraftTask>& tasks, const Visit& visit) {
  for (DraftTask& task : tasks) {
    for (DraftKernel& kernel : task.kernels) {
      for (Strided& view : kernel.inputs) visit(kernel, view);
      for (Strided& view : kernel.outputs) visit(kernel, view);
    }
  }
}

}  // namespace

void AlignRows(std::deque<DraftTask>& tasks, Storages& storages) {
  std::map<int, Padding> paddings;  // By storage.
  ForEachDraftView(tasks, [&](const DraftKernel& kernel, const Strided& view) {
    if (!kernel.kernel.has_matmul() || view.shape.size() < 2) return;
    if (const auto padding = PaddingFor(view, storages[view.storage]))
      paddings.emplace(view.storage, *padding);
  });
  // Logits and their gradient have the same gaps, so to leave one dense may leave another so.
  for (size_t before = 0; std::exchange(before, paddings.size()) != paddings.size();) {
    ForEachDraftView(tasks, [&](const DraftKernel& kernel, const Strided& view) {
      const auto found = paddings.find(view.storage);
      if (found == paddings.end()) return;
      const bool lacks_twin = kernel.kernel.has_cross_entropy_gradient() &&
                              !(paddings.contains(kernel.inputs[1].storage) &&
                                paddings.contains(kernel.outputs[0].storage));
      if (lacks_twin || !TakesGaps(kernel, view, found->second.dense.shape[1]) ||
          !found->second.Apply(view)) {
        paddings.erase(found);
      }
    });
  }
  ForEachDraftView(tasks, [&](const DraftKernel& /*kernel*/, Strided& view) {
    if (const auto found = paddings.find(view.storage); found != paddings.end())
      view = *found->second.Apply(view);
  });
  for (const auto& [storage, padding] : paddings) {
    const Strided& padded = padding.padded;
    storages[storage].bytes = padded.shape[0] * padded.strides[0] * SizeOf(padded.dtype);
  }
}

}  // namespace pipeshard
