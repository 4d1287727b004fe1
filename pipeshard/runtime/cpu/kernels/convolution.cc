// Convolutions as matrix products. The patches that the window covers are copied a panel at a time,
// with a row for each channel and tap, and a column for each position. The positions of all images
// count as one run, so that small images still make wide products.
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/float_views.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/scratch.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/onednn.h"
#include "pipeshard/runtime/cpu/kernels/phases.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/convolution.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

enum class Pass { kForward, kInputGradient, kWeightGradient };

// In these two, the last vector overlaps the one before it: masked stores are slow on some CPUs.
HWY_INLINE void GatherRow(const float* source, int64_t stride, int64_t count, float* target) {
  if (stride == 1 && count >= kLanes) {
    const int64_t last = count - kLanes;
    for (int64_t i = 0; i < last; i += kLanes) Store(Load(source + i), target + i);
    Store(Load(source + last), target + last);
    return;
  }
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  for (; stride == 2 && i + kLanes < count; i += kLanes) {
    const float* pairs = source + 2 * i;
    Store(hn::ConcatEven(Floats(), Load(pairs + kLanes), Load(pairs)), target + i);
  }
#endif
  for (; i < count; ++i) target[i] = source[i * stride];
}

HWY_INLINE void AddRow(const float* source, int64_t count, float* target, int64_t stride) {
  if (stride != 1 || count < kLanes) {
    for (int64_t i = 0; i < count; ++i) target[i * stride] += source[i];
    return;
  }
  const int64_t last = count - kLanes;
  const Vector last_sum = hn::Add(Load(target + last), Load(source + last));
  for (int64_t i = 0; i < last; i += kLanes) {
    Store(hn::Add(Load(target + i), Load(source + i)), target + i);
  }
  Store(last_sum, target + last);
}

// One group of a convolution. Of the three tensors, the pass writes one or its gradient.
class Group {
 public:
  Group(const WindowedShape& shape, Pass pass, const proto::Kernel& kernel,
        const KernelArguments& arguments, int64_t group)
      : shape_(shape),
        pass_(pass),
        accumulates_(kernel.accumulate()),
        input_plane_(shape.input[0] * shape.input[1]),
        depth_(shape.input_channels * shape.taps()),
        panel_{reinterpret_cast<float*>(arguments.scratch), kPatchPanelColumns},
        outputs_(panel_.From(std::max(kPatchPanelRows, shape.taps()), 0)) {
    float* first = Start(kernel.inputs(0), arguments);
    float* second = Start(kernel.inputs(1), arguments);
    float* result = Start(kernel.outputs(0), arguments);
    x_ = pass == Pass::kForward ? first : (pass == Pass::kInputGradient ? result : second);
    x_ += group * shape.input_channels * input_plane_;
    y_ = pass == Pass::kForward ? result : first;
    y_ += group * shape.output_channels * shape.positions();
    weights_ = {pass == Pass::kWeightGradient ? result : second, depth_};
    weights_ = weights_.From(group * shape.output_channels, 0);
  }

  absl::Status Run() const {
    if (ReadsInPlace()) {
      for (int64_t image = 0; image < shape_.batch; ++image) {
        RETURN_IF_ERROR(Multiply({0, depth_}, shape_.positions(), Input(image), Output(image),
                                 pass_ == Pass::kWeightGradient && (accumulates_ || image > 0)));
      }
      return absl::OkStatus();
    }
    for (int64_t image = 0; pass_ == Pass::kInputGradient && image < shape_.batch; ++image) {
      std::fill_n(Input(image).data, shape_.input_channels * input_plane_, 0.0F);
    }
    const int64_t total = shape_.batch * shape_.positions();
    const int64_t block = EvenBlock(total, kPatchPanelColumns, kMatMulPadding);
    for (int64_t first = 0; first < total; first += block) {
      RETURN_IF_ERROR(RunAt({first, std::min(first + block, total)}));
    }
    return absl::OkStatus();
  }

 private:
  // A run of one row of the output, as one tap sees it in the first channel of a panel.
  struct Segment {
    float* panel;
    int64_t size;
    Interval inside;  // The part that does not read padding.
    float* input;     // What the first of those reads.
  };

  // An image's planes, as rows.
  Matrix<float> Input(int64_t image) const {
    return {x_ + image * shape_.groups * shape_.input_channels * input_plane_, input_plane_};
  }
  Matrix<float> Output(int64_t image) const {
    return {y_ + image * shape_.groups * shape_.output_channels * shape_.positions(),
            shape_.positions()};
  }

  // With a 1x1 window, an image is its own patches. A copy still pays if it is small, or if its
  // planes would all fall in a few sets of the cache.
  bool ReadsInPlace() const {
    constexpr int64_t kConflictingStride = 256;
    const auto is_point = [](const WindowAxis& axis) {
      return axis.size == 1 && axis.stride == 1 && axis.pad_before == 0 && axis.pad_after == 0;
    };
    return std::ranges::all_of(shape_.window, is_point) && input_plane_ >= kPatchPanelColumns &&
           input_plane_ % kConflictingStride != 0;
  }

  // The pass's product, for some `rows` of the patches.
  absl::Status Multiply(Interval rows, int64_t positions, Matrix<float> patches,
                        Matrix<float> outputs, bool adds) const {
    const int64_t channels = shape_.output_channels;
    const Matrix<float> weights = weights_.From(0, rows.begin);
    if (pass_ == Pass::kForward) {
      return MultiplyWithOneDnn(
          {channels, positions, rows.size(), weights, patches, adds, outputs});
    }
    if (pass_ == Pass::kInputGradient) {
      return MultiplyWithOneDnn(
          {rows.size(), positions, channels, weights.Transposed(), outputs, adds, patches});
    }
    return MultiplyWithOneDnn(
        {channels, rows.size(), positions, outputs, patches.Transposed(), adds, weights});
  }

  absl::Status RunAt(Interval positions) const {
    const int64_t taps = shape_.taps();
    const int64_t block =
        EvenBlock(shape_.input_channels, std::max<int64_t>(kPatchPanelRows / taps, 1), 1);
    if (pass_ != Pass::kForward) CopyOutputs(positions);
    for (int64_t first = 0; first < shape_.input_channels; first += block) {
      const Interval channels = {first, std::min(first + block, shape_.input_channels)};
      const bool adds = pass_ == Pass::kWeightGradient ? accumulates_ || positions.begin > 0
                                                       : pass_ == Pass::kForward && first > 0;
      if (pass_ != Pass::kInputGradient) GatherPatches(positions, channels);
      RETURN_IF_ERROR(Multiply({channels.begin * taps, channels.end * taps}, positions.size(),
                               panel_, outputs_, adds));
      if (pass_ == Pass::kInputGradient) AddPatches(positions, channels);
    }
    if (pass_ == Pass::kForward) CopyOutputs(positions);
    return absl::OkStatus();
  }

  // Between the output and its copy in scratch, in the pass's direction.
  void CopyOutputs(Interval positions) const {
    for (int64_t at = positions.begin, count = 0; at < positions.end; at += count) {
      const int64_t in_image = at % shape_.positions();
      count = std::min(shape_.positions() - in_image, positions.end - at);
      Matrix<float> source = Output(at / shape_.positions()).From(0, in_image);
      Matrix<float> target = outputs_.From(0, at - positions.begin);
      if (pass_ == Pass::kForward) std::swap(source, target);
      CopyMatrix(shape_.output_channels, count, source, target);
    }
  }

  template <typename Visit>
  HWY_INLINE void ForEachSegment(Interval positions, int64_t channel, const Visit& visit) const {
    const auto& [down, along] = shape_.window;
    const auto [height, width] = shape_.output;
    for (int64_t at = positions.begin, count = 0; at < positions.end; at += count) {
      const int64_t column = at % width;
      const int64_t row = at / width % height;
      count = std::min(width - column, positions.end - at);
      float* plane = &Input(at / shape_.positions())(channel, 0);
      for (int64_t j = 0; j < along.size; ++j) {
        const Interval columns = PositionsInside(along, j, column + count, shape_.input[1]);
        const int64_t first = std::max(columns.begin, column);
        for (int64_t i = 0; i < down.size; ++i) {
          Segment segment = {&panel_(i * along.size + j, at - positions.begin), count, {}, plane};
          const int64_t source_row = down.Source(row, i);
          if (source_row >= 0 && source_row < shape_.input[0] && first < columns.end) {
            segment.inside = {first - column, columns.end - column};
            segment.input += source_row * shape_.input[1] + along.Source(first, j);
          }
          visit(segment);
        }
      }
    }
  }

  void GatherPatches(Interval positions, Interval channels) const {
    const int64_t count = channels.size();
    const int64_t step = shape_.taps() * kPatchPanelColumns;
    const int64_t stride = shape_.window[1].stride;
    const int64_t plane = input_plane_;
    ForEachSegment(positions, channels.begin, [=](Segment segment) HWY_ATTR {
      const auto clear = [&](int64_t column) HWY_ATTR {
        for (int64_t c = 0; c < count; ++c) segment.panel[c * step + column] = 0;
      };
      for (int64_t column = 0; column < segment.inside.begin; ++column) clear(column);
      for (int64_t column = segment.inside.end; column < segment.size; ++column) clear(column);
      for (int64_t c = 0; c < count; ++c) {
        GatherRow(segment.input + c * plane, stride, segment.inside.size(),
                  segment.panel + c * step + segment.inside.begin);
      }
    });
  }

  void AddPatches(Interval positions, Interval channels) const {
    const int64_t count = channels.size();
    const int64_t step = shape_.taps() * kPatchPanelColumns;
    const int64_t stride = shape_.window[1].stride;
    const int64_t plane = input_plane_;
    ForEachSegment(positions, channels.begin, [=](Segment segment) HWY_ATTR {
      for (int64_t c = 0; c < count; ++c) {
        AddRow(segment.panel + c * step + segment.inside.begin, segment.inside.size(),
               segment.input + c * plane, stride);
      }
    });
  }

  const WindowedShape& shape_;
  const Pass pass_;
  const bool accumulates_;
  const int64_t input_plane_;
  const int64_t depth_;
  const Matrix<float> panel_;
  const Matrix<float> outputs_;  // At the panel's positions.
  float* x_;
  float* y_;
  Matrix<float> weights_;
};

absl::Status RunConvolution(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const WindowedShape shape = WindowedShapeOf(kernel);
  Pass pass = Pass::kForward;
  if (kernel.has_convolution_input_gradient()) pass = Pass::kInputGradient;
  if (kernel.has_convolution_weight_gradient()) pass = Pass::kWeightGradient;
  for (int64_t group = 0; group < shape.groups; ++group) {
    RETURN_IF_ERROR(Group(shape, pass, kernel, arguments, group).Run());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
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

HWY_EXPORT(RunConvolution);

Prepared PrepareConvolution(const proto::Kernel& kernel) {
  if (std::ranges::any_of(kernel.inputs(), IsNarrow) || IsNarrow(kernel.outputs(0))) {
    return std::make_unique<WidenedConvolution>(kernel);
  }
  const auto is_empty = [](const proto::View& view) { return NumElements(view.shape()) == 0; };
  if (std::ranges::any_of(kernel.inputs(), is_empty)) return Calling(SumNoTerms, kernel);
  if (WindowedShapeOf(kernel).IsPlanewise()) return PreparePlanewise(kernel);
  return Calling(PIPESHARD_BEST_VERSION(RunConvolution), kernel);
}

}  // namespace pipeshard::cpu
#endif
