#include "pipeshard/compiler/lowering/epilogue.h"

#include <algorithm>
#include <map>

namespace pipeshard {
namespace {

// The one row that a view repeats, if it is dense and has that length.
std::optional<Strided> RepeatedRow(const Strided& view, int64_t length) {
  if (view.shape.empty() || view.shape.back() != length || view.strides.back() != 1) return {};
  for (size_t dim = 0; dim + 1 < view.shape.size(); ++dim) {
    if (view.shape[dim] > 1 && view.strides[dim] != 0) return {};
  }
  Strided row = view;
  row.shape = {length};
  row.strides = {1};
  return row;
}

// What `sum` adds to each row of `result`, if that is all it does.
std::optional<Strided> AddedBias(const DraftKernel& sum, const Strided& result) {
  const proto::Elementwise& program = sum.kernel.elementwise();
  if (program.steps_size() != 1 || program.steps(0).function() != proto::FN_ADD ||
      sum.inputs.size() != 2 || sum.outputs.size() != 1 || !sum.outputs[0].IsDense()) {
    return {};
  }
  const int term = sum.inputs[0].storage == result.storage ? 0 : 1;
  const Strided& bias = sum.inputs[1 - term];
  if (sum.inputs[term] != result.Reshaped(sum.inputs[term].shape) || bias.dtype != result.dtype ||
      sum.outputs[0].dtype != result.dtype) {
    return {};
  }
  return RepeatedRow(bias, result.shape.back());
}

}  // namespace

void FoldBiasesIntoProducts(DraftTask& task, Storages& storages) {
  std::map<int, int> reads;
  for (const DraftKernel& kernel : task.kernels) {
    for (const Strided& view : kernel.inputs) ++reads[view.storage];
  }
  for (int index = static_cast<int>(task.kernels.size()) - 2; index >= 0; --index) {
    DraftKernel& product = task.kernels[index];
    const DraftKernel& sum = task.kernels[index + 1];
    if (!product.kernel.has_matmul() || product.kernel.accumulate()) continue;
    Strided& result = product.outputs[0];
    const Storage& storage = storages[result.storage];
    if (storage.address || storage.last_task != task.id || reads[result.storage] != 1 ||
        NumElements(sum.outputs[0].shape) != NumElements(result.shape)) {
      continue;
    }
    const std::optional<Strided> bias = AddedBias(sum, result);
    // Memory that the task did not make may be that of the product's operands.
    if (!bias || storages[sum.outputs[0].storage].task != task.id) continue;
    product.inputs.push_back(*bias);
    result = sum.outputs[0].Reshaped(result.shape).value();
    task.kernels.erase(task.kernels.begin() + index + 1);
    for (int& count : task.kernels_after) count -= count > index + 1 ? 1 : 0;
  }
}

}  // namespace pipeshard
