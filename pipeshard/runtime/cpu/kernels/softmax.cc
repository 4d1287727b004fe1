// Softmax, log-sum-exp and cross-entropy, and their gradients.
#include <cmath>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/softmax.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

void RunSoftmax(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  Staging staging(kernel, arguments);
  const Staged xs = staging.Input(0);
  const Staged ys = staging.Output(0);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* x = xs.Read(row * width, width);
    float* y = ys.Draft(row * width);
    const Vector largest = Splat(LargestOf(x, width));
    const double sum = SumOver(width, [=](auto at) HWY_ATTR {
      const Vector weight = Exponential(hn::Sub(at.Load(x), largest));
      at.Store(weight, y);
      return weight;
    });
    const Vector share = Splat(static_cast<float>(1 / sum));
    ForEachVector(width, [=](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(y), share), y); });
    ys.Commit(row * width, width);
  }
}

void RunSoftmaxGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  Staging staging(kernel, arguments);
  const Staged dys = staging.Input(0);
  const Staged ys = staging.Input(1);
  const Staged dxs = staging.Output(0);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* dy = dys.Read(row * width, width);
    const float* y = ys.Read(row * width, width);
    float* dx = dxs.Draft(row * width);
    const Vector expected = Splat(static_cast<float>(
        SumOver(width, [=](auto at) HWY_ATTR { return hn::Mul(at.Load(dy), at.Load(y)); })));
    ForEachVector(width, [=](auto at) HWY_ATTR {
      at.Store(hn::Mul(at.Load(y), hn::Sub(at.Load(dy), expected)), dx);
    });
    dxs.Commit(row * width, width);
  }
}

// A tile without classes, or with all of them masked, gives minus infinity.
float LogSumExpOf(const float* logits, int64_t width) {
  const float largest = LargestOf(logits, width);
  if (!std::isfinite(largest)) return largest;
  const double sum = SumOver(width, [=](auto at) HWY_ATTR {
    return Exponential(hn::Sub(at.Load(logits), Splat(largest)));
  });
  return static_cast<float>(std::log(sum) + largest);
}

void RunLogSumExp(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const int64_t stride = RowStride(kernel.inputs(0));
  Staging staging(kernel, arguments);
  const Staged logits = staging.Input(0);
  const Staged log_sums = staging.Output(0);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    log_sums.Set(row, LogSumExpOf(logits.Read(row * stride, width), width));
  }
}

absl::Status CheckLabels(const proto::Kernel& kernel, const int64_t* labels,
                         const proto::View& logits) {
  const proto::Tiles* tiles = TilesOf(kernel);
  const int64_t classes = tiles == nullptr ? logits.shape(1) : tiles->size();
  for (const int64_t label : absl::MakeConstSpan(labels, logits.shape(0))) {
    if (label != kIgnoredLabel && (label < 0 || label >= classes)) {
      return InvalidArgument("'", kernel.name(), "': label ", label, " is out of range for ",
                             classes, " classes");
    }
  }
  return absl::OkStatus();
}

absl::Status RunCrossEntropy(const proto::Kernel& kernel, const KernelArguments& arguments,
                             int64_t first_class) {
  const int64_t width = kernel.inputs(0).shape(1);
  const int64_t stride = RowStride(kernel.inputs(0));
  const int64_t* labels = Start<int64_t>(kernel.inputs(1), arguments);
  RETURN_IF_ERROR(CheckLabels(kernel, labels, kernel.inputs(0)));
  Staging staging(kernel, arguments);
  const Staged logits = staging.Input(0);
  const Staged log_sums = staging.Input(2);
  const Staged losses = staging.Output(0);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const int64_t column = labels[row] - first_class;  // Negative for an ignored label.
    const bool is_here = column >= 0 && column < width;
    losses.Set(row, is_here ? log_sums.Get(row) - logits.Get(row * stride + column) : 0);
  }
  return absl::OkStatus();
}

absl::Status RunCrossEntropyGradient(const proto::Kernel& kernel, const KernelArguments& arguments,
                                     int64_t first_class) {
  const int64_t width = kernel.inputs(1).shape(1);
  const int64_t stride = RowStride(kernel.inputs(1));
  const int64_t* labels = Start<int64_t>(kernel.inputs(2), arguments);
  RETURN_IF_ERROR(CheckLabels(kernel, labels, kernel.inputs(1)));
  Staging staging(kernel, arguments);
  const Staged dlosses = staging.Input(0);
  const Staged logits = staging.Input(1);
  const Staged log_sums = staging.Input(3);
  const Staged dlogits = staging.Output(0);
  for (int64_t row = 0; row < kernel.inputs(1).shape(0); ++row) {
    float* dx = dlogits.Draft(row * stride);
    if (labels[row] == kIgnoredLabel) {
      std::fill_n(dx, width, 0);
    } else {
      const float* x = logits.Read(row * stride, width);
      const Vector dloss = Splat(dlosses.Get(row));
      const Vector log_sum = Splat(log_sums.Get(row));
      ForEachVector(width, [=](auto at) HWY_ATTR {
        at.Store(hn::Mul(dloss, Exponential(hn::Sub(at.Load(x), log_sum))), dx);
      });
      const int64_t column = labels[row] - first_class;
      if (column >= 0 && column < width) dx[column] -= dlosses.Get(row);
    }
    dlogits.Commit(row * stride, width);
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
HWY_EXPORT(RunLogSumExp);
HWY_EXPORT(RunCrossEntropy);
HWY_EXPORT(RunCrossEntropyGradient);

Prepared PrepareSoftmax(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunSoftmax), kernel);
}

Prepared PrepareSoftmaxGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunSoftmaxGradient), kernel);
}

Prepared PrepareLogSumExp(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunLogSumExp), kernel);
}

Prepared PrepareCrossEntropy(const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(PIPESHARD_BEST_VERSION(RunCrossEntropy), kernel, tile_begin);
}

Prepared PrepareCrossEntropyGradient(const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(PIPESHARD_BEST_VERSION(RunCrossEntropyGradient), kernel, tile_begin);
}

}  // namespace pipeshard::cpu
#endif
