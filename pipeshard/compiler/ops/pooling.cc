// Maximum and average pooling, over the last two axes.
#include <limits>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/windowed.h"

namespace pipeshard {
namespace {

struct Pool {
  proto::Pooling::Kind kind;
  WindowAxes window;
};

std::string Describe(const Pool& pool, const char* suffix) {
  constexpr std::array kNames = {"max", "average", "padded_average"};
  return absl::StrCat(kNames[pool.kind], "_pool", suffix, "(", WindowToString(pool.window), ")");
}

void CopyTo(const Pool& pool, proto::Pooling& pooling) {
  pooling.set_kind(pool.kind);
  *pooling.mutable_window() = ToProto(pool.window);
}

FactorRule PlaneFactors(const OpTypes& types) {
  return FactorRule::FromPatterns(types, {"nc__", "nc__"}, {"nc__"});
}

Shape AsPlanes(const Shape& image) { return {image[0] * image[1], image[2], image[3]}; }

// An element of the output is `share` times the sum of some elements of x.
struct Pooled {
  std::vector<int64_t> sources;
  double share = 1;
};

Pooled PooledAt(const Pool& pool, const Array& x, const Shape& output, int64_t index) {
  const int64_t position = index % (output[2] * output[3]);
  const int64_t plane = index / (output[2] * output[3]) * x.dim(2) * x.dim(3);
  Pooled pooled;
  for (const Tap& tap : TapsAt(pool.window, x.type.shape, output, position)) {
    const int64_t source = plane + tap.in_plane;
    if (pool.kind != proto::Pooling::MAX || pooled.sources.empty()) {
      pooled.sources.push_back(source);
    } else if (x[source] > x[pooled.sources[0]] || std::isnan(x[source])) {
      pooled.sources[0] = source;
    }
  }
  int64_t count = std::ssize(pooled.sources);
  if (pool.kind == proto::Pooling::AVERAGE_WITH_PADDING) {
    count = pool.window[0].TapsInside(position / output[3], x.dim(2), /*with_padding=*/true) *
            pool.window[1].TapsInside(position % output[3], x.dim(3), /*with_padding=*/true);
  }
  if (count > 0) pooled.share = 1 / static_cast<double>(count);
  return pooled;
}

// dy, x -> dx.
class PoolingGradientOp : public GradientOp<Pool> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return Describe(attributes(), "_gradient"); }
  FactorRule Factors(const OpTypes& types) const override { return PlaneFactors(types); }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& gradient = *operands[0];
    for (int64_t i = 0; i < gradient.size(); ++i) {
      const Pooled pooled = PooledAt(attributes(), *operands[1], gradient.type.shape, i);
      for (int64_t source : pooled.sources) results[0][source] += pooled.share * gradient[i];
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_pooling_gradient());
    const Shape planes = AsPlanes(emitter.result_shape(0));
    EmitInFloat32(emitter, kernel, {AsPlanes(emitter.operand_shape(0)), planes}, planes);
  }
};

class PoolingOp : public OpWith<Pool> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return Describe(attributes(), ""); }
  FactorRule Factors(const OpTypes& types) const override { return PlaneFactors(types); }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    const Value x = request.operands[0];
    return Emit<PoolingGradientOp>(attributes(), {request.gradient, x}, x.type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    Array& y = results[0];
    for (int64_t i = 0; i < y.size(); ++i) {
      const Pooled pooled = PooledAt(attributes(), x, y.type.shape, i);
      for (int64_t source : pooled.sources) y[i] += pooled.share * x[source];
      // The taps of a dilated window may all miss the image.
      if (pooled.sources.empty() && attributes().kind == proto::Pooling::MAX) {
        y[i] = -std::numeric_limits<double>::infinity();
      }
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    CopyTo(attributes(), *kernel.mutable_pooling());
    EmitInFloat32(emitter, kernel, {AsPlanes(emitter.operand_shape(0))},
                  AsPlanes(emitter.result_shape(0)));
  }
};

// In ceil mode a window may hang over the end, but never starts past the image.
int64_t CountPositions(const WindowAxis& axis, int64_t length, bool ceil_mode) {
  const int64_t travel = axis.Travel(length);
  if (!ceil_mode || travel <= -axis.stride) return travel < 0 ? 0 : travel / axis.stride + 1;
  const int64_t last = CeilDiv(travel, axis.stride);
  return axis.Source(last, 0) < length ? last + 1 : last;
}

Value MakePooling(proto::Pooling::Kind kind, Value x, const Shape& sizes,
                  const PoolingOptions& options) {
  const absl::StatusOr<WindowAxes> window = WindowOver(x, sizes, options.sliding);
  if (!window.ok()) return Refuse("pooling", {x}, std::string(window.status().message()));
  const Sides input = SidesOf(x);
  Sides output = {};
  for (int i = 0; i < 2; ++i) {
    const WindowAxis& axis = (*window)[i];
    if (std::max(axis.pad_before, axis.pad_after) >= axis.extent()) {
      return Refuse("pooling", {x}, "each pad must be smaller than the window");
    }
    output[i] = CountPositions(axis, input[i], options.ceil_mode);
    if (output[i] == 0) return Refuse("pooling", {x}, "the window is larger than the padded image");
  }
  const Value image = Reshape(x, {x.dim(0), x.dim(1), input[0], input[1]});
  const TensorType type = {DType::kFloat32, {x.dim(0), x.dim(1), output[0], output[1]}};
  return Reshape(Emit<PoolingOp>(Pool{kind, *window}, {image}, type),
                 ImageLike(x, x.dim(1), output));
}

}  // namespace

Value MaxPool(Value x, const Shape& window, const PoolingOptions& options) {
  return MakePooling(proto::Pooling::MAX, x, window, options);
}

Value AveragePool(Value x, const Shape& window, const PoolingOptions& options) {
  return MakePooling(
      options.counts_padding ? proto::Pooling::AVERAGE_WITH_PADDING : proto::Pooling::AVERAGE, x,
      window, options);
}

}  // namespace pipeshard
