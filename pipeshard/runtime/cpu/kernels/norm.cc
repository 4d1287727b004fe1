// Layer and RMS normalization, and their gradients.
#include <cmath>

#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/norm.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Normalizes by one row's mean and reciprocal deviation.
class RowStatistics {
 public:
  RowStatistics(const float* statistics, int64_t row)
      : mean_(Splat(statistics[2 * row])), reciprocal_(Splat(statistics[2 * row + 1])) {}

  HWY_INLINE Vector Normalize(Vector x) const { return hn::Mul(hn::Sub(x, mean_), reciprocal_); }
  HWY_INLINE Vector reciprocal() const { return reciprocal_; }

 private:
  Vector mean_;
  Vector reciprocal_;
};

template <typename Term>
HWY_INLINE float MeanOver(int64_t count, const Term& term) {
  return static_cast<float>(SumOver(count, term) / static_cast<double>(count));
}

// The variance takes a pass of its own, which keeps it accurate when the mean is large.
void MeasureRow(const float* x, int64_t width, const proto::Norm& norm, float* statistics) {
  const float mean =
      norm.subtract_mean() ? MeanOver(width, [&](auto at) HWY_ATTR { return at.Load(x); }) : 0;
  const float variance = MeanOver(width, [&](auto at) HWY_ATTR {
    const Vector centered = hn::Sub(at.Load(x), Splat(mean));
    return hn::Mul(centered, centered);
  });
  statistics[0] = mean;
  statistics[1] = 1 / std::sqrt(variance + norm.epsilon());
}

void RunNorm(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const float* x = Start(kernel.inputs(0), arguments);
  const float* scale = Start(kernel.inputs(1), arguments);
  const float* bias = kernel.inputs_size() > 2 ? Start(kernel.inputs(2), arguments) : nullptr;
  float* y = Start(kernel.outputs(0), arguments);
  float* statistics = Start(kernel.outputs(1), arguments);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row, x += width, y += width) {
    MeasureRow(x, width, kernel.norm(), statistics + 2 * row);
    const RowStatistics measured(statistics, row);
    ForEachVector(width, [=](auto at) HWY_ATTR {
      const Vector shift = bias == nullptr ? Splat(0) : at.Load(bias);
      at.Store(hn::MulAdd(measured.Normalize(at.Load(x)), at.Load(scale), shift), y);
    });
  }
}

void RunNormInputGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const float* scale = Start(kernel.inputs(2), arguments);
  const bool subtracts_mean = kernel.norm_input_gradient().subtract_mean();
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* dy = Start(kernel.inputs(0), arguments) + row * width;
    const float* x = Start(kernel.inputs(1), arguments) + row * width;
    float* dx = Start(kernel.outputs(0), arguments) + row * width;
    const RowStatistics measured(Start(kernel.inputs(3), arguments), row);
    const auto scaled = [=](auto at) HWY_ATTR { return hn::Mul(at.Load(dy), at.Load(scale)); };
    const Vector mean = Splat(subtracts_mean ? MeanOver(width, scaled) : 0);
    const Vector projection = Splat(MeanOver(width, [=](auto at) HWY_ATTR {
      return hn::Mul(scaled(at), measured.Normalize(at.Load(x)));
    }));
    ForEachVector(width, [=](auto at) HWY_ATTR {
      const Vector shared = hn::MulAdd(projection, measured.Normalize(at.Load(x)), mean);
      at.Store(hn::Mul(hn::Sub(scaled(at), shared), measured.reciprocal()), dx);
    });
  }
}

void RunNormScaleGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const float* dy = Start(kernel.inputs(0), arguments);
  const float* x = Start(kernel.inputs(1), arguments);
  const float* statistics = Start(kernel.inputs(3), arguments);
  SumColumns(kernel.inputs(0).shape(0), width, kernel.accumulate(),
             Start(kernel.outputs(0), arguments),
             [=](int64_t row, int64_t column, auto at) HWY_ATTR {
               const int64_t first = row * width + column;
               return hn::Mul(at.Load(dy + first),
                              RowStatistics(statistics, row).Normalize(at.Load(x + first)));
             });
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunNorm);
HWY_EXPORT(RunNormInputGradient);
HWY_EXPORT(RunNormScaleGradient);

Prepared PrepareNorm(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunNorm), kernel);
}

Prepared PrepareNormInputGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunNormInputGradient), kernel);
}

Prepared PrepareNormScaleGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunNormScaleGradient), kernel);
}

}  // namespace pipeshard::cpu
#endif
