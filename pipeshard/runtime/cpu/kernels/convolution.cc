// Chooses the routine for a convolution or one of its gradients, and widens bfloat16 for it.
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/convolution_products.h"

namespace pipeshard::cpu {
namespace {

void SumNoTerms(const proto::Kernel& kernel, const KernelArguments& arguments) {
  if (kernel.accumulate()) return;
  std::fill_n(Start(kernel.outputs(0), arguments), NumElements(kernel.outputs(0).shape()), 0.0F);
}

// Runs the float32 kernel, with a copy in scratch for each bfloat16 operand.
class WidenedConvolution : public CpuKernel {
 public:
  explicit WidenedConvolution(proto::Kernel kernel)
      : views_{kernel.inputs(0), kernel.inputs(1), kernel.outputs(0)} {
    for (int slot = 0; slot <= kResult; ++slot) {
      proto::View& view =
          slot == kResult ? *kernel.mutable_outputs(0) : *kernel.mutable_inputs(slot);
      view.set_slot(slot);
      view.set_offset(0);
      view.set_type(proto::FLOAT32);
    }
    wide_ = PrepareConvolution(kernel);
  }

  absl::Status Run(const KernelArguments& arguments) const override {
    std::array<std::byte*, kResult + 1> slots;
    std::byte* unused = arguments.scratch;
    for (int slot = 0; slot <= kResult; ++slot) {
      const proto::View& view = views_[slot];
      slots[slot] = IsNarrow(view) ? unused : Start<std::byte>(view, arguments);
      if (!IsNarrow(view)) continue;
      const int64_t count = NumElements(view.shape());
      unused += RoundUp(count * int64_t{sizeof(float)}, kBufferAlignment);
      if (slot == kResult) continue;
      ConvertRow(Start<BFloat16>(view, arguments), count, reinterpret_cast<float*>(slots[slot]));
    }
    RETURN_IF_ERROR(wide_->Run({slots, unused}));
    if (const proto::View& result = views_[kResult]; IsNarrow(result)) {
      ConvertRow(reinterpret_cast<float*>(slots[kResult]), NumElements(result.shape()),
                 Start<BFloat16>(result, arguments));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int kResult = 2;

  std::array<proto::View, kResult + 1> views_;
  Prepared wide_;
};

}  // namespace

Prepared PrepareConvolution(const proto::Kernel& kernel) {
  if (std::ranges::any_of(kernel.inputs(), IsNarrow) || IsNarrow(kernel.outputs(0))) {
    return std::make_unique<WidenedConvolution>(kernel);
  }
  const auto is_empty = [](const proto::View& view) { return NumElements(view.shape()) == 0; };
  if (std::ranges::any_of(kernel.inputs(), is_empty)) return Calling(SumNoTerms, kernel);
  if (WindowedShapeOf(kernel).IsPlanewise()) return PreparePlanewise(kernel);
  return PrepareConvolutionProducts(kernel);
}

}  // namespace pipeshard::cpu
