// Layer and RMS normalization, and their gradients.
#include <cmath>
#include <optional>

#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/norm.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Normalizes by one row's mean and reciprocal deviation.
class RowStatistics {
 public:
  RowStatistics(float mean, float reciprocal)
      : mean_(Splat(mean)), reciprocal_(Splat(reciprocal)) {}
  RowStatistics(const Staged& statistics, int64_t row)
      : RowStatistics(statistics.Get(2 * row), statistics.Get(2 * row + 1)) {}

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
std::pair<float, float> MeasureRow(const float* x, int64_t width, const proto::Norm& norm) {
  const float mean =
      norm.subtract_mean() ? MeanOver(width, [&](auto at) HWY_ATTR { return at.Load(x); }) : 0;
  const float variance = MeanOver(width, [&](auto at) HWY_ATTR {
    const Vector centered = hn::Sub(at.Load(x), Splat(mean));
    return hn::Mul(centered, centered);
  });
  return {mean, 1 / std::sqrt(variance + norm.epsilon())};
}

void RunNorm(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  Staging staging(kernel, arguments);
  const Staged xs = staging.Input(0);
  const float* scale = staging.Input(1).Read(0, width);
  const float* bias = kernel.inputs_size() > 2 ? staging.Input(2).Read(0, width) : nullptr;
  const Staged ys = staging.Output(0);
  const Staged statistics = staging.Output(1);
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* x = xs.Read(row * width, width);
    float* y = ys.Draft(row * width);
    const auto [mean, reciprocal] = MeasureRow(x, width, kernel.norm());
    statistics.Set(2 * row, mean);
    statistics.Set(2 * row + 1, reciprocal);
    const RowStatistics measured(mean, reciprocal);
    ForEachVector(width, [=](auto at) HWY_ATTR {
      const Vector shift = bias == nullptr ? Splat(0) : at.Load(bias);
      at.Store(hn::MulAdd(measured.Normalize(at.Load(x)), at.Load(scale), shift), y);
    });
    ys.Commit(row * width, width);
  }
}

void WriteInputGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  Staging staging(kernel, arguments);
  const Staged dys = staging.Input(0);
  const Staged xs = staging.Input(1);
  const float* scale = staging.Input(2).Read(0, width);
  const Staged statistics = staging.Input(3);
  const Staged dxs = staging.Output(0);
  std::optional<Staged> addends;
  if (kernel.inputs_size() > 4) addends = staging.Input(4);
  const bool subtracts_mean = kernel.norm_input_gradient().subtract_mean();
  for (int64_t row = 0; row < kernel.inputs(0).shape(0); ++row) {
    const float* dy = dys.Read(row * width, width);
    const float* x = xs.Read(row * width, width);
    float* dx = dxs.Draft(row * width);
    const RowStatistics measured(statistics, row);
    const auto scaled = [=](auto at) HWY_ATTR { return hn::Mul(at.Load(dy), at.Load(scale)); };
    const Vector mean = Splat(subtracts_mean ? MeanOver(width, scaled) : 0);
    const Vector projection = Splat(MeanOver(width, [=](auto at) HWY_ATTR {
      return hn::Mul(scaled(at), measured.Normalize(at.Load(x)));
    }));
    ForEachVector(width, [=](auto at) HWY_ATTR {
      const Vector shared = hn::MulAdd(projection, measured.Normalize(at.Load(x)), mean);
      at.Store(hn::Mul(hn::Sub(scaled(at), shared), measured.reciprocal()), dx);
    });
    if (addends) {
      const float* addend = addends->Read(row * width, width);
      ForEachVector(width,
                    [=](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(dx), at.Load(addend)), dx); });
    }
    dxs.Commit(row * width, width);
  }
}

void SumScaleGradient(const proto::Kernel& kernel, int output, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  Staging staging(kernel, arguments);
  const Staged dys = staging.Input(0);
  const Staged xs = staging.Input(1);
  const Staged statistics = staging.Input(3);
  const Staged dscale = staging.Output(output);
  const auto terms_of = [=](int64_t row, int64_t column, int64_t count) HWY_ATTR {
    const float* dy = dys.Read(row * width + column, count);
    const float* x = xs.Read(row * width + column, count);
    // A closure that held vectors would be copied through memory.
    const float mean = statistics.Get(2 * row);
    const float reciprocal = statistics.Get(2 * row + 1);
    return [=](auto at) HWY_ATTR {
      return hn::Mul(at.Load(dy), RowStatistics(mean, reciprocal).Normalize(at.Load(x)));
    };
  };
  SumColumns<kStagingBlock>(kernel.inputs(0).shape(0), width, kernel.accumulate(), dscale.Draft(0),
                            terms_of);
  dscale.Commit(0, width);
}

void SumBiasGradient(const proto::Kernel& kernel, int output, const KernelArguments& arguments) {
  const int64_t width = kernel.inputs(0).shape(1);
  const Staged dys = Staging(kernel, arguments).Input(0);
  const auto terms_of = [=](int64_t row, int64_t column, int64_t count) HWY_ATTR {
    return [dy = dys.Read(row * width + column, count)](auto at) HWY_ATTR { return at.Load(dy); };
  };
  SumColumns<kStagingBlock>(kernel.inputs(0).shape(0), width, kernel.accumulate(),
                            Start(kernel.outputs(output), arguments), terms_of);
}

void RunNormInputGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  WriteInputGradient(kernel, arguments);
  if (kernel.outputs_size() > 1) SumScaleGradient(kernel, 1, arguments);
  if (kernel.outputs_size() > 2) SumBiasGradient(kernel, 2, arguments);
}

void RunNormScaleGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  SumScaleGradient(kernel, 0, arguments);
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
