// Softmax and cross-entropy, and their gradients.
#include <cmath>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/softmax.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

void RunSoftmax(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* x = Start(kernel.inputs(0), arguments) + row * width;
    float* y = Start(kernel.outputs(0), arguments) + row * width;
    const Vector largest = Splat(LargestOf(x, width));
    const double sum = SumOver(width, [=](auto at) HWY_ATTR {
      const Vector weight = Exponential(hn::Sub(at.Load(x), largest));
      at.Store(weight, y);
      return weight;
    });
    const Vector share = Splat(static_cast<float>(1 / sum));
    ForEachVector(width, [=](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(y), share), y); });
  }
}

void RunSoftmaxGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* dy = Start(kernel.inputs(0), arguments) + row * width;
    const float* y = Start(kernel.inputs(1), arguments) + row * width;
    float* dx = Start(kernel.outputs(0), arguments) + row * width;
    const Vector expected = Splat(static_cast<float>(
        SumOver(width, [=](auto at) HWY_ATTR { return hn::Mul(at.Load(dy), at.Load(y)); })));
    ForEachVector(width, [=](auto at) HWY_ATTR {
      at.Store(hn::Mul(at.Load(y), hn::Sub(at.Load(dy), expected)), dx);
    });
  }
}

absl::Status CheckLabels(const proto::Kernel& kernel, const int64_t* labels,
                         const proto::View& logits) {
  const int64_t classes = logits.shape(1);
  for (const int64_t label : absl::MakeConstSpan(labels, logits.shape(0))) {
    if (label != kIgnoredLabel && (label < 0 || label >= classes)) {
      return InvalidArgument("'", kernel.name(), "': label ", label, " is out of range for ",
                             classes, " classes");
    }
  }
  return absl::OkStatus();
}

absl::Status RunCrossEntropy(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const int64_t* labels = Start<int64_t>(kernel.inputs(1), arguments);
  float* losses = Start(kernel.outputs(0), arguments);
  float* log_sums = Start(kernel.outputs(1), arguments);
  RETURN_IF_ERROR(CheckLabels(kernel, labels, kernel.inputs(0)));
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    if (labels[row] == kIgnoredLabel) {
      losses[row] = log_sums[row] = 0;
      continue;
    }
    const float* logits = Start(kernel.inputs(0), arguments) + row * width;
    const float largest = LargestOf(logits, width);
    const double excess = std::log(SumOver(width, [=](auto at) HWY_ATTR {
      return Exponential(hn::Sub(at.Load(logits), Splat(largest)));
    }));
    losses[row] = static_cast<float>(excess + (double{largest} - logits[labels[row]]));
    log_sums[row] = static_cast<float>(excess + largest);
  }
  return absl::OkStatus();
}

absl::Status RunCrossEntropyGradient(const proto::Kernel& kernel,
                                     const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(1).shape(1);
  const float* dlosses = Start(kernel.inputs(0), arguments);
  const int64_t* labels = Start<int64_t>(kernel.inputs(2), arguments);
  const float* log_sums = Start(kernel.inputs(3), arguments);
  RETURN_IF_ERROR(CheckLabels(kernel, labels, kernel.inputs(1)));
  for (int64_t row = 0; row < kernel.inputs(1).shape(0); ++row) {
    const float* logits = Start(kernel.inputs(1), arguments) + row * width;
    float* dlogits = Start(kernel.outputs(0), arguments) + row * width;
    if (labels[row] == kIgnoredLabel) {
      std::fill_n(dlogits, width, 0);
      continue;
    }
    const Vector dloss = Splat(dlosses[row]);
    const Vector log_sum = Splat(log_sums[row]);
    ForEachVector(width, [=](auto at) HWY_ATTR {
      at.Store(hn::Mul(dloss, Exponential(hn::Sub(at.Load(logits), log_sum))), dlogits);
    });
    dlogits[labels[row]] -= dlosses[row];
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunSoftmax);
HWY_EXPORT(RunSoftmaxGradient);
HWY_EXPORT(RunCrossEntropy);
HWY_EXPORT(RunCrossEntropyGradient);

Prepared PrepareSoftmax(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunSoftmax), kernel);
}

Prepared PrepareSoftmaxGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunSoftmaxGradient), kernel);
}

Prepared PrepareCrossEntropy(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunCrossEntropy), kernel);
}

Prepared PrepareCrossEntropyGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunCrossEntropyGradient), kernel);
}

}  // namespace pipeshard::cpu
#endif
