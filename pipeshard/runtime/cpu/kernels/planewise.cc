// Windows that slide over one plane at a time: depthwise convolutions and poolings.
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"
#include "pipeshard/runtime/cpu/kernels/phases.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/planewise.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Sets each element of the wide output to what `combine(total, input, tap)` makes of its window.
template <typename Combine>
HWY_INLINE void Slide(const Phases& phases, const Phases::Memory& memory, float first,
                      const Combine& combine) {
  constexpr int kVectors = 4;
  static_assert(kVectors * kLanes <= kPlaneOverrun);
  const int64_t taps = phases.shape().taps();
  const int64_t* offsets = phases.offsets().data();
  for (int64_t at = 0, span = phases.span(); at < span; at += kVectors * kLanes) {
    std::array<Vector, kVectors> totals;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) totals[i] = Splat(first);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const float* input = memory.input + offsets[tap] + at;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        totals[i] = combine(totals[i], Load(input + i * kLanes), tap);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) Store(totals[i], memory.output + at + i * kLanes);
  }
}

// The reverse: adds `term(at, tap)` to the gradient of what each tap reads, one tap after the
// other. A term must be zero where the output's gradient is, as it is past the end.
template <typename Term>
HWY_INLINE void Spread(const Phases& phases, const Phases::Memory& memory, const Term& term) {
  for (int64_t tap = 0; tap < phases.shape().taps(); ++tap) {
    float* gradient = memory.input_gradient + phases.offsets()[tap];
    for (int64_t at = 0, span = phases.span(); at < span; at += kLanes) {
      Store(hn::Add(Load(gradient + at), term(at, tap)), gradient + at);
    }
  }
}

HWY_INLINE void ClearInputGradient(const Phases& phases, const Phases::Memory& memory) {
  std::fill_n(memory.input_gradient, phases.floats() + kPlaneOverrun, 0.0F);
}

void Convolve(const Phases& phases, const proto::Kernel& kernel, const KernelArguments& arguments) {
  const WindowedShape& shape = phases.shape();
  const Phases::Memory memory = phases.Prepare(arguments.scratch, 0);
  float* x = Start(kernel.inputs(0), arguments);
  float* y = Start(kernel.outputs(0), arguments);
  for (int64_t plane = 0; plane < shape.batch * shape.groups; ++plane) {
    phases.LoadInput(x + plane * phases.input_plane(), memory.input);
    const float* weights = Start(kernel.inputs(1), arguments) +
                           plane % shape.groups * shape.output_channels * shape.taps();
    for (int64_t k = 0; k < shape.output_channels; ++k) {
      Slide(phases, memory, 0, [weights](Vector total, Vector input, int64_t tap) HWY_ATTR {
        return hn::MulAdd(input, Splat(weights[tap]), total);
      });
      phases.StoreOutput(memory.output, y);
      weights += shape.taps();
      y += shape.positions();
    }
  }
}

void InputGradient(const Phases& phases, const proto::Kernel& kernel,
                   const KernelArguments& arguments) {
  const WindowedShape& shape = phases.shape();
  const Phases::Memory memory = phases.Prepare(arguments.scratch, 0);
  float* dy = Start(kernel.inputs(0), arguments);
  float* dx = Start(kernel.outputs(0), arguments);
  for (int64_t plane = 0; plane < shape.batch * shape.groups; ++plane) {
    ClearInputGradient(phases, memory);
    const float* weights = Start(kernel.inputs(1), arguments) +
                           plane % shape.groups * shape.output_channels * shape.taps();
    for (int64_t k = 0; k < shape.output_channels; ++k) {
      phases.LoadOutput(dy, memory.output_gradient);
      Spread(phases, memory,
             [weights, wide = memory.output_gradient](int64_t at, int64_t tap)
                 HWY_ATTR { return hn::Mul(Load(wide + at), Splat(weights[tap])); });
      weights += shape.taps();
      dy += shape.positions();
    }
    phases.StoreInput(memory.input_gradient, dx + plane * phases.input_plane());
  }
}

void WeightGradient(const Phases& phases, const proto::Kernel& kernel,
                    const KernelArguments& arguments) {
  const WindowedShape& shape = phases.shape();
  const Phases::Memory memory = phases.Prepare(arguments.scratch, 0);
  float* dy = Start(kernel.inputs(0), arguments);
  float* x = Start(kernel.inputs(1), arguments);
  float* sums = Start(kernel.outputs(0), arguments);
  const int64_t group_sums = shape.output_channels * shape.taps();
  if (!kernel.accumulate()) std::fill_n(sums, shape.groups * group_sums, 0.0F);
  for (int64_t plane = 0; plane < shape.batch * shape.groups; ++plane) {
    phases.LoadInput(x + plane * phases.input_plane(), memory.input);
    float* sum = sums + plane % shape.groups * group_sums;
    for (int64_t k = 0; k < shape.output_channels; ++k, dy += shape.positions()) {
      phases.LoadOutput(dy, memory.output_gradient);
      for (int64_t offset : phases.offsets()) {
        *sum++ += static_cast<float>(SumOver(phases.span(), [&](auto at) HWY_ATTR {
          return hn::Mul(at.Load(memory.output_gradient), at.Load(memory.input + offset));
        }));
      }
    }
  }
}

// Sets each factor to the share of an average that one element of its window has.
void FindShares(const Phases& phases, proto::Pooling::Kind kind, float* factors) {
  const WindowedShape& shape = phases.shape();
  const auto counted = [&](int dim, int64_t position) {
    return shape.window[dim].TapsInside(position, shape.input[dim],
                                        kind == proto::Pooling::AVERAGE_WITH_PADDING);
  };
  std::fill_n(factors, phases.span() + kPlaneOverrun, 0.0F);
  for (int64_t row = 0; row < shape.output[0]; ++row) {
    const int64_t rows = counted(0, row);
    for (int64_t column = 0; column < shape.output[1]; ++column) {
      const int64_t count = std::max<int64_t>(rows * counted(1, column), 1);
      factors[row * phases.width() + column] = 1 / static_cast<float>(count);
    }
  }
}

HWY_INLINE void Scale(const Phases& phases, const float* factors, float* wide) {
  for (int64_t at = 0, span = phases.span(); at < span; at += kLanes) {
    Store(hn::Mul(Load(wide + at), Load(factors + at)), wide + at);
  }
}

void FindMaxima(const Phases& phases, const Phases::Memory& memory) {
  Slide(phases, memory, -kInfinity, [](Vector total, Vector input, int64_t /*tap*/) HWY_ATTR {
    return MaxOrNan(total, input);
  });
}

void Pool(const Phases& phases, const proto::Kernel& kernel, const KernelArguments& arguments) {
  const bool takes_max = kernel.pooling().kind() == proto::Pooling::MAX;
  const Phases::Memory memory = phases.Prepare(arguments.scratch, takes_max ? -kInfinity : 0);
  if (!takes_max) FindShares(phases, kernel.pooling().kind(), memory.factors);
  float* x = Start(kernel.inputs(0), arguments);
  float* y = Start(kernel.outputs(0), arguments);
  for (int64_t plane = 0; plane < phases.shape().batch; ++plane) {
    phases.LoadInput(x + plane * phases.input_plane(), memory.input);
    if (takes_max) {
      FindMaxima(phases, memory);
    } else {
      Slide(phases, memory, 0, [](Vector total, Vector input, int64_t /*tap*/) HWY_ATTR {
        return hn::Add(total, input);
      });
      Scale(phases, memory.factors, memory.output);
    }
    phases.StoreOutput(memory.output, y + plane * phases.shape().positions());
  }
}

// The first tap that holds a window's maximum takes its gradient, and leaves none for later ones.
void SpreadToMaxima(const Phases& phases, const Phases::Memory& memory) {
  FindMaxima(phases, memory);
  Spread(phases, memory,
         [memory, offsets = phases.offsets().data()](int64_t at, int64_t tap) HWY_ATTR {
           const auto takes =
               hn::Eq(Load(memory.input + offsets[tap] + at), Load(memory.output + at));
           const Vector left = Load(memory.output_gradient + at);
           Store(hn::IfThenZeroElse(takes, left), memory.output_gradient + at);
           return hn::IfThenElseZero(takes, left);
         });
}

void PoolGradient(const Phases& phases, const proto::Kernel& kernel,
                  const KernelArguments& arguments) {
  const bool takes_max = kernel.pooling_gradient().kind() == proto::Pooling::MAX;
  const Phases::Memory memory = phases.Prepare(arguments.scratch, -kInfinity);
  if (!takes_max) FindShares(phases, kernel.pooling_gradient().kind(), memory.factors);
  float* dy = Start(kernel.inputs(0), arguments);
  float* x = Start(kernel.inputs(1), arguments);
  float* dx = Start(kernel.outputs(0), arguments);
  for (int64_t plane = 0; plane < phases.shape().batch; ++plane) {
    ClearInputGradient(phases, memory);
    phases.LoadOutput(dy + plane * phases.shape().positions(), memory.output_gradient);
    if (takes_max) {
      phases.LoadInput(x + plane * phases.input_plane(), memory.input);
      SpreadToMaxima(phases, memory);
    } else {
      Scale(phases, memory.factors, memory.output_gradient);
      Spread(phases, memory, [wide = memory.output_gradient](int64_t at, int64_t /*tap*/) HWY_ATTR {
        return Load(wide + at);
      });
    }
    phases.StoreInput(memory.input_gradient, dx + plane * phases.input_plane());
  }
}

void RunPlanewise(const Phases& phases, const proto::Kernel& kernel,
                  const KernelArguments& arguments) {
  if (kernel.has_convolution()) return Convolve(phases, kernel, arguments);
  if (kernel.has_convolution_input_gradient()) return InputGradient(phases, kernel, arguments);
  if (kernel.has_convolution_weight_gradient()) return WeightGradient(phases, kernel, arguments);
  if (kernel.has_pooling()) return Pool(phases, kernel, arguments);
  PoolGradient(phases, kernel, arguments);
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunPlanewise);

Prepared PreparePlanewise(const proto::Kernel& kernel) {
  return Calling(
      [run = PIPESHARD_BEST_VERSION(RunPlanewise), phases = Phases(WindowedShapeOf(kernel))](
          const proto::Kernel& description, const KernelArguments& arguments) {
        run(phases, description, arguments);
      },
      kernel);
}

}  // namespace pipeshard::cpu
#endif
