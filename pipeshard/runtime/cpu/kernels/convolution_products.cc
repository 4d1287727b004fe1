// The columns of each product are channels, so its speed does not depend on the size of the images.
// Its first factor is read from a WindowBox, and its result is transposed on the way out.
#include "pipeshard/runtime/cpu/kernels/convolution_products.h"

#include "pipeshard/runtime/cpu/kernels/blocked_product.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"
#include "pipeshard/runtime/cpu/kernels/window_box.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/convolution_products.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// A first factor whose rows and columns lie at listed offsets.
struct ListedFactor {
  const float* Row(int64_t i) const { return data + rows[i]; }
  int64_t Column(int64_t k) const { return columns[k]; }
  ListedFactor FromRow(int64_t i) const { return {data, rows + i, columns}; }

  const float* data;
  const int64_t* rows;
  const int64_t* columns;
};

// Equal parts of `total` terms or channels. The one after the last is empty.
struct Parts {
  static Parts OfTerms(int64_t total) { return {total, EvenBlock(total, kMatMulPanelRows, 48)}; }
  static Parts OfChannels(int64_t total) {
    return {total, EvenBlock(total, kMatMulPanelColumns, kPatchColumns)};
  }
  Interval First() const { return After({}); }
  Interval After(Interval part) const { return {part.end, std::min(part.end + step, total)}; }

  int64_t total;
  int64_t step;
};

// Along one axis: a window that slides over a source, and where its results and weights are.
struct Sweep {
  WindowAxis window;
  int64_t positions = 0;
  int64_t first_target = 0;
  int64_t target_step = 1;
  int64_t first_tap = 0;
  int64_t tap_step = 1;
};
using Sweeps = std::array<Sweep, 2>;

// The inputs that lie whole strides from `first` are read by the same taps, so their gradient is a
// convolution of the output's with those taps, in reverse order. There may be none.
Sweep GradientSweep(const WindowAxis& axis, int64_t length, int64_t first) {
  const int64_t period = axis.stride / std::gcd(axis.stride, axis.dilation);
  Sweep sweep = {{.size = 0}, CeilDiv(length - first, axis.stride), first, axis.stride};
  for (int64_t tap = axis.size - 1; tap >= axis.size - axis.phases(); --tap) {
    const int64_t distance = axis.Source(0, tap) - first;
    if (distance % axis.stride != 0) continue;
    sweep.window = {.size = tap / period + 1,
                    .dilation = period * axis.dilation / axis.stride,
                    .pad_before = distance / axis.stride};
    sweep.first_tap = tap;
    sweep.tap_step = -period;
  }
  return sweep;
}

// One group of a convolution. Of x, y and the weights, each pass writes one or its gradient.
class Group {
 public:
  Group(const WindowedShape& shape, int64_t group, std::array<float*, 3> x_y_weights,
        float* scratch)
      : shape_(shape),
        x_(PlanesOf(x_y_weights[0], group, shape.input_channels, shape.input)),
        y_(PlanesOf(x_y_weights[1], group, shape.output_channels, shape.output)),
        weights_(
            Matrix<float>{x_y_weights[2], x_.channels * shape.taps()}.From(group * y_.channels, 0)),
        panel_(scratch),
        box_(panel_ + ConvolutionScratch(shape).panel),
        sums_(box_ + ConvolutionScratch(shape).box) {}

  void Forward() {
    for (int64_t image = 0; IsPlainProduct() && image < shape_.batch; ++image) {
      MultiplyPlain({y_.channels, y_.plane(), x_.channels}, weights_, Rows(x_, image), false,
                    Rows(y_, image));
    }
    if (IsPlainProduct()) return;
    const Sweeps sweeps = {Sweep{shape_.window[0], shape_.output[0]},
                           Sweep{shape_.window[1], shape_.output[1]}};
    const auto block = [&](Interval terms, Interval channels) {
      return AsStored(weights_.Transposed().From(terms.begin, channels.begin));
    };
    Slide(
        sweeps, x_, y_,
        [&](Interval terms, Interval channels, const Panel& panel)
            HWY_ATTR { Pack(0, terms.size(), block(terms, channels), panel); },
        [&](Interval terms, Interval channels) {
          return Lookahead(terms.size(), channels.size(), block(terms, channels));
        });
  }

  void InputGradient() {
    for (int64_t image = 0; IsPlainProduct() && image < shape_.batch; ++image) {
      MultiplyPlain({x_.channels, x_.plane(), y_.channels}, weights_.Transposed(), Rows(y_, image),
                    false, Rows(x_, image));
    }
    if (IsPlainProduct()) return;
    const auto& [down, along] = shape_.window;
    for (int64_t i = 0; i < std::min(down.stride, x_.sides[0]); ++i) {
      for (int64_t j = 0; j < std::min(along.stride, x_.sides[1]); ++j) {
        SlideBack({GradientSweep(down, x_.sides[0], i), GradientSweep(along, x_.sides[1], j)});
      }
    }
  }

  void WeightGradient(bool accumulate) {
    for (int64_t image = 0; IsPlainProduct() && image < shape_.batch; ++image) {
      MultiplyPlain({y_.channels, x_.channels, x_.plane()}, Rows(y_, image),
                    Rows(x_, image).Transposed(), accumulate || image > 0, weights_);
    }
    if (IsPlainProduct()) return;
    const Matrix<float> sums = SumsOf(y_);
    const Parts parts = Parts::OfTerms(weights_.row_stride);
    for (Interval terms = parts.First(); terms.size() > 0; terms = parts.After(terms)) {
      const Matrix<float> block = weights_.From(0, terms.begin).Transposed();
      if (accumulate) CopyMatrix(terms.size(), y_.channels, block, sums);
      Lookahead ahead(y_.channels, accumulate ? parts.After(terms).size() : terms.size(),
                      AsStored(weights_.From(0, accumulate ? terms.end : terms.begin)));
      bool adds = accumulate;
      ForEachTile(shape_.batch, y_.sides, kConvolutionPanelRows, [&](const PositionTile& tile) {
        SumOverPositions(terms, tile, {std::exchange(adds, true) ? sums : Matrix<float>{}, sums},
                         ahead);
      });
      CopyMatrix(terms.size(), y_.channels, sums, block);
    }
  }

 private:
  Planes PlanesOf(float* tensor, int64_t group, int64_t channels, const Sides& sides) const {
    const int64_t floats = channels * sides[0] * sides[1];
    return {tensor + group * floats, shape_.groups * floats, channels, sides};
  }

  static Matrix<float> Rows(const Planes& planes, int64_t image) {
    return {planes.At(image, 0), planes.plane()};
  }

  // With a column for each of their channels, and room to fill the last patch.
  Matrix<float> SumsOf(const Planes& planes) const {
    return {sums_, SpreadRowFloats(RoundUp(planes.channels, kPatchColumns))};
  }

  // With a 1x1 window, an image is a factor as it lies. That pays unless it is small.
  bool IsPlainProduct() const {
    const auto is_point = [](const WindowAxis& axis) {
      return axis.size == 1 && axis.stride == 1 && axis.pad_before == 0 && axis.pad_after == 0;
    };
    return std::ranges::all_of(shape_.window, is_point) && x_.plane() >= kMatMulPanelColumns;
  }

  void MultiplyPlain(std::array<int64_t, 3> sizes, Matrix<float> a, Matrix<float> b, bool adds,
                     Matrix<float> c) const {
    MultiplyInBlocks(
        {sizes[0], sizes[1], sizes[2], AsStored(a), AsStored(b), 1, adds ? c : Matrix<float>{}, c},
        panel_);
  }

  static void MultiplyPadded(int64_t rows, const ListedFactor& a, Panel panel,
                             const Destination& to, Lookahead& sooner, Lookahead& later) {
    panel.columns = RoundUp(panel.columns, kLanes);
    MultiplyPanel(rows, a, panel, to, sooner, later);
  }

  // `pack(terms, channels, panel)` fills a panel with weights, and `locate` says where they are.
  template <typename PackWeights, typename Locate>
  void Slide(const Sweeps& sweeps, const Planes& source, const Planes& target,
             const PackWeights& pack, const Locate& locate) {
    const WindowAxes window = {sweeps[0].window, sweeps[1].window};
    const Parts all_terms = Parts::OfTerms(source.channels * window[0].size * window[1].size);
    const Parts all_channels = Parts::OfChannels(target.channels);
    const Matrix<float> sums = SumsOf(target);
    const auto multiply = [&](const PositionTile& tile, Interval terms) HWY_ATTR {
      const Destination to = {terms.begin > 0 ? sums : Matrix<float>{}, sums};
      Lookahead nothing;
      for (Interval part = all_channels.First(); part.size() > 0; part = all_channels.After(part)) {
        const Panel panel = {panel_, terms.size(), part.size()};
        pack(terms, part, panel);
        Lookahead ahead = part.end < target.channels
                              ? locate(terms, all_channels.After(part))
                              : locate(all_terms.After(terms), all_channels.First());
        MultiplyPadded(tile.size(), {box_, positions_.data(), terms_.data()}, panel,
                       to.From(0, part.begin), ahead, nothing);
      }
    };
    ForEachTile(shape_.batch, {sweeps[0].positions, sweeps[1].positions}, kConvolutionPositions,
                [&](const PositionTile& tile) {
                  const WindowBox box(window, tile);
                  box.FindPositions(positions_.data());
                  for (Interval terms = all_terms.First(); terms.size() > 0;
                       terms = all_terms.After(terms)) {
                    box.Load(source, terms, box_);
                    box.FindTerms(terms, terms_.data());
                    multiply(tile, terms);
                  }
                  StoreSums(sweeps, tile, sums, target);
                });
  }

  static void StoreSums(const Sweeps& sweeps, const PositionTile& tile, Matrix<float> sums,
                        const Planes& target) {
    const auto& [down, along] = sweeps;
    const auto& [rows, columns] = tile.ranges;
    const int64_t rows_at_once = down.target_step * along.target_step == 1 ? rows.size() : 1;
    const int64_t run = rows_at_once * columns.size();
    for (int64_t image = tile.images.begin; image < tile.images.end; ++image) {
      for (int64_t row = rows.begin; row < rows.end; row += rows_at_once) {
        float* first = target.At(image, 0) + along.first_target +
                       columns.begin * along.target_step +
                       (down.first_target + row * down.target_step) * target.sides[1];
        CopyMatrix<float>(target.channels, run, sums.Transposed(),
                          {first, target.plane(), along.target_step});
        sums = sums.From(run, 0);
      }
    }
  }

  void SlideBack(const Sweeps& sweeps) {
    const int64_t taps = sweeps[0].window.size * sweeps[1].window.size;
    if (taps == 0) {
      ForEachTile(shape_.batch, {sweeps[0].positions, sweeps[1].positions}, kConvolutionPositions,
                  [&](const PositionTile& tile) {
                    float zero = 0;
                    StoreSums(sweeps, tile, {&zero, 0, 0}, x_);
                  });
      return;
    }
    Slide(
        sweeps, y_, x_,
        [&](Interval terms, Interval channels, const Panel& panel)
            HWY_ATTR { PackBack(sweeps, terms, channels, panel); },
        [&](Interval terms, Interval channels) {
          const int64_t first = terms.begin / taps;
          return Lookahead(CeilDiv(terms.end, taps) - first, channels.size() * shape_.taps(),
                           AsStored(weights_.From(first, channels.begin * shape_.taps())));
        });
  }

  // Here a term is an output channel and one of the sweeps' taps.
  void PackBack(const Sweeps& sweeps, Interval terms, Interval channels, const Panel& panel) const {
    const auto& [down, along] = sweeps;
    const int64_t stride = shape_.taps();
    const int64_t taps = down.window.size * along.window.size;
    std::array<int64_t, kMatMulPanelRows> offsets;
    for (int64_t at = 0; at < std::min(taps, terms.size()); ++at) {
      const int64_t tap = (terms.begin + at) % taps;
      offsets[at] =
          (terms.begin + at) / taps * weights_.row_stride +
          (down.first_tap + tap / along.window.size * down.tap_step) * shape_.window[1].size +
          along.first_tap + tap % along.window.size * along.tap_step;
    }
    for (int64_t at = taps; at < terms.size(); ++at) {
      offsets[at] = offsets[at - taps] + weights_.row_stride;
    }
    for (int64_t column = 0; column < panel.columns; column += kPatchColumns) {
      const float* from = &weights_(0, (channels.begin + column) * stride);
      float* to = panel.Sliver(column).data;
      const int64_t width = panel.WidthAt(column);
      for (int64_t at = 0; at < terms.size(); ++at, to += kPatchColumns) {
        const float* term = from + offsets[at];
        if (width == kPatchColumns) {
#pragma GCC unroll 32
          for (int64_t i = 0; i < kPatchColumns; ++i) to[i] = term[i * stride];
        } else {
          for (int64_t i = 0; i < width; ++i) to[i] = term[i * stride];
        }
      }
    }
  }

  // The product of the tile's patches, transposed, and of the output's gradient there.
  void SumOverPositions(Interval terms, const PositionTile& tile, const Destination& to,
                        Lookahead& ahead) {
    const WindowBox box(shape_.window, tile);
    box.Load(x_, terms, box_);
    box.FindTerms(terms, terms_.data());
    box.FindPositions(positions_.data());
    const int64_t in_plane = tile.ranges[0].begin * y_.sides[1] + tile.ranges[1].begin;
    const auto gradient = [&](int64_t image, int64_t position, int64_t channel) {
      return AsStored(Rows(y_, image).Transposed().From(position, channel));
    };
    const Parts parts = Parts::OfChannels(y_.channels);
    for (Interval part = parts.First(); part.size() > 0; part = parts.After(part)) {
      const Panel panel = {panel_, tile.size(), part.size()};
      for (int64_t image = 0; image < tile.images.size(); ++image) {
        Pack(image * tile.per_image(), tile.per_image(),
             gradient(tile.images.begin + image, in_plane, part.begin), panel);
      }
      const int64_t next = in_plane + tile.per_image();
      Lookahead next_tile(std::min(tile.per_image(), y_.plane() - next), part.size(),
                          gradient(tile.images.begin, next, part.begin));
      MultiplyPadded(terms.size(), {box_, terms_.data(), positions_.data()}, panel,
                     to.From(0, part.begin), next_tile, ahead);
    }
  }

  const WindowedShape& shape_;
  const Planes x_;
  const Planes y_;
  const Matrix<float> weights_;
  float* const panel_;
  float* const box_;
  float* const sums_;
  // Offsets in the box.
  std::array<int64_t, kConvolutionPositions> positions_;
  std::array<int64_t, kMatMulPanelRows> terms_;
};

void RunConvolution(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const WindowedShape shape = WindowedShapeOf(kernel);
  float* first = Start(kernel.inputs(0), arguments);
  float* second = Start(kernel.inputs(1), arguments);
  float* result = Start(kernel.outputs(0), arguments);
  auto* scratch = reinterpret_cast<float*>(arguments.scratch);
  for (int64_t group = 0; group < shape.groups; ++group) {
    if (kernel.has_convolution()) {
      Group(shape, group, {first, result, second}, scratch).Forward();
    } else if (kernel.has_convolution_input_gradient()) {
      Group(shape, group, {result, first, second}, scratch).InputGradient();
    } else {
      Group(shape, group, {second, first, result}, scratch).WeightGradient(kernel.accumulate());
    }
  }
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunConvolution);

Prepared PrepareConvolutionProducts(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunConvolution), kernel);
}

}  // namespace pipeshard::cpu
#endif
