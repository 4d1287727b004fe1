// What the files of this folder share: one Prepare function for each kind of kernel, and the means
// to write one. Each expects a checked kernel of its kind, with at least one element to write.
// `tile_begin` is the first index of the device's tile, or 0 if the kernel has no tiles.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "pipeshard/runtime/cpu/kernels/common/kernel.h"

namespace pipeshard::cpu {

using Prepared = std::unique_ptr<CpuKernel>;

Prepared PrepareElementwise(const proto::Kernel& kernel);
Prepared PrepareMatMul(const proto::Kernel& kernel);
Prepared PrepareReduce(const proto::Kernel& kernel);
Prepared PrepareScan(const proto::Kernel& kernel);
Prepared PrepareSort(const proto::Kernel& kernel);
Prepared PrepareListTokens(const proto::Kernel& kernel, int rank);
Prepared PrepareRoutedProduct(const proto::Kernel& kernel, int64_t tile_begin);  // Or its gradient.
Prepared PrepareTakeTile(const proto::Kernel& kernel, int64_t tile_begin);
Prepared PrepareGather(const proto::Kernel& kernel, int64_t tile_begin);
Prepared PrepareScatterAdd(const proto::Kernel& kernel, int64_t tile_begin);
Prepared PrepareNorm(const proto::Kernel& kernel);
Prepared PrepareNormInputGradient(const proto::Kernel& kernel);
Prepared PrepareNormScaleGradient(const proto::Kernel& kernel);
Prepared PrepareSoftmax(const proto::Kernel& kernel);
Prepared PrepareSoftmaxGradient(const proto::Kernel& kernel);
Prepared PrepareAttention(const proto::Kernel& kernel, const MeshPlace& place);  // Or its gradient.
Prepared PrepareLogSumExp(const proto::Kernel& kernel);
Prepared PrepareCrossEntropy(const proto::Kernel& kernel, int64_t tile_begin);
Prepared PrepareCrossEntropyGradient(const proto::Kernel& kernel, int64_t tile_begin);
// These two also prepare gradients. The second takes poolings, and convolutions of such a shape.
Prepared PrepareConvolution(const proto::Kernel& kernel);
Prepared PreparePlanewise(const proto::Kernel& kernel);

// The address of a view's first element.
template <typename T = float>
T* Start(const proto::View& view, const KernelArguments& arguments) {
  return reinterpret_cast<T*>(arguments.slots[view.slot()] + view.offset());
}

// A kernel that calls `run(kernel, arguments)`, which may return a status. It suits kinds that have
// nothing to work out in advance.
template <typename Function>
Prepared Calling(Function run, const proto::Kernel& kernel) {
  class Caller : public CpuKernel {
   public:
    Caller(Function function, proto::Kernel description)
        : function_(std::move(function)), kernel_(std::move(description)) {}

    absl::Status Run(const KernelArguments& arguments) const override {
      if constexpr (std::is_void_v<decltype(function_(kernel_, arguments))>) {
        function_(kernel_, arguments);
        return absl::OkStatus();
      } else {
        return function_(kernel_, arguments);
      }
    }

   private:
    Function function_;
    proto::Kernel kernel_;
  };
  return std::make_unique<Caller>(std::move(run), kernel);
}

// The same for `run(kernel, arguments, tile_begin)`.
template <typename Function>
Prepared Calling(Function run, const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(
      [run, tile_begin](const proto::Kernel& description, const KernelArguments& arguments) {
        return run(description, arguments, tile_begin);
      },
      kernel);
}

}  // namespace pipeshard::cpu
