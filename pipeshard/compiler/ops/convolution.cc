// Convolutions, and transposed ones.
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/windowed.h"

namespace pipeshard {
namespace {

// A convolution and its two gradients relate the same three tensors: x[n,g,c,h,w],
// weights[g,k,c,r,s] and y[n,g,k,p,q]. Each makes one of them from the other two, so one op serves
// all, and is its own gradient.
enum Side { kInput, kWeights, kOutput };

// By the side that is made: the sides of the operands.
constexpr std::array<std::array<Side, 2>, 3> kOperandSides = {
    {{kOutput, kWeights}, {kOutput, kInput}, {kInput, kWeights}}};

struct Convolving {
  Side result;
  WindowAxes window;
};

template <typename T>
std::array<T, 3> BySide(Side side, T first, T second, T result) {
  std::array<T, 3> all;
  all[kOperandSides[side][0]] = first;
  all[kOperandSides[side][1]] = second;
  all[side] = result;
  return all;
}

// Calls `visit` with the index in each side of every term of the convolution.
template <typename Visit>
void ForEachTerm(const WindowAxes& window, const Shape& x, const Shape& y, const Visit& visit) {
  const int64_t taps = window[0].size * window[1].size;
  const int64_t positions = y[3] * y[4];
  for (int64_t position = 0; position < positions; ++position) {
    for (const Tap& tap : TapsAt(window, x, y, position)) {
      for (int64_t plane = 0; plane < y[0] * y[1] * y[2]; ++plane) {
        const int64_t filter = plane % (y[1] * y[2]);
        for (int64_t c = 0; c < x[2]; ++c) {
          visit(std::array{(plane / y[2] * x[2] + c) * x[3] * x[4] + tap.in_plane,
                           (filter * x[2] + c) * taps + tap.in_window,
                           plane * positions + position});
        }
      }
    }
  }
}

class ConvolutionOp : public OpWith<Convolving> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    constexpr std::array kSuffixes = {"_input_gradient", "_weight_gradient", ""};
    return absl::StrCat("convolution", kSuffixes[side()], "(", WindowToString(window()), ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    constexpr std::array kPatterns = {"ngc__", "gkc__", "ngk__"};
    const auto [first, second] = kOperandSides[side()];
    return FactorRule::FromPatterns(types, {kPatterns[first], kPatterns[second]},
                                    {kPatterns[side()]});
  }

  bool HasProducts() const override { return true; }

  Value Gradient(const GradientRequest& request, int operand) const override {
    const auto values = BySide(side(), request.operands[0], request.operands[1], request.gradient);
    const Side wanted = kOperandSides[side()][operand];
    const auto [first, second] = kOperandSides[wanted];
    return Emit<ConvolutionOp>(Convolving{wanted, window()}, {values[first], values[second]},
                               values[wanted].type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const auto arrays = BySide<const Array*>(side(), operands[0], operands[1], results.data());
    const std::array<Side, 2> sides = kOperandSides[side()];
    ForEachTerm(window(), arrays[kInput]->type.shape, arrays[kOutput]->type.shape,
                [&](const std::array<int64_t, 3>& at) {
                  results[0][at[side()]] +=
                      (*operands[0])[at[sides[0]]] * (*operands[1])[at[sides[1]]];
                });
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Convolution convolution;
    *convolution.mutable_window() = ToProto(window());
    proto::Kernel kernel;
    if (side() == kOutput) *kernel.mutable_convolution() = convolution;
    if (side() == kInput) *kernel.mutable_convolution_input_gradient() = convolution;
    if (side() == kWeights) *kernel.mutable_convolution_weight_gradient() = convolution;
    const Strided first = emitter.DenseOperand(0, emitter.operand_shape(0));
    const Strided second = emitter.DenseOperand(1, emitter.operand_shape(1));
    emitter.Emit(kernel, {first, second}, {emitter.Result(0, emitter.result_shape(0))});
  }

  bool CanAccumulate() const override { return side() == kWeights; }

 private:
  Side side() const { return attributes().result; }
  const WindowAxes& window() const { return attributes().window; }
};

absl::StatusOr<WindowAxes> WindowOfWeight(Value x, Value weight,
                                          const ConvolutionOptions& options) {
  if (weight.dtype() != DType::kFloat32 || weight.rank() != x.rank() || x.rank() < 2) {
    return InvalidArgument("the weight must hold floats, and have the rank of the image");
  }
  if (options.groups < 1 || x.dim(1) % options.groups != 0 || weight.dim(0) % options.groups != 0) {
    return InvalidArgument("the channels do not divide into ", options.groups, " groups");
  }
  return WindowOver(x, {weight.shape().begin() + 2, weight.shape().end()}, options.sliding);
}

// Makes an image from another, with the groups set apart for the op.
Value ApplyConvolution(const Convolving& convolving, Value x, Value weight,
                       const ConvolutionOptions& options, int64_t channels, const Sides& sides) {
  const int64_t groups = options.groups;
  const auto in_groups = [&](int64_t count, const Sides& size) {
    return Shape{x.dim(0), groups, count / groups, size[0], size[1]};
  };
  const Value image = Reshape(x, in_groups(x.dim(1), SidesOf(x)));
  const Value filters = Reshape(weight, {groups, weight.dim(0) / groups, weight.dim(1),
                                         convolving.window[0].size, convolving.window[1].size});
  const Value result = Reshape(Emit<ConvolutionOp>(convolving, {image, filters},
                                                   {DType::kFloat32, in_groups(channels, sides)}),
                               ImageLike(x, channels, sides));
  if (!options.bias.valid()) return result;
  if (options.bias.shape() != Shape{channels}) {
    return Refuse("convolution", {x, weight, options.bias},
                  "the bias must have a value for each output channel");
  }
  return result + Reshape(options.bias, x.rank() == 3 ? Shape{channels, 1} : Shape{channels, 1, 1});
}

}  // namespace

bool IsConvolution(const Node& node) { return node.As<Convolving>() != nullptr; }

Value Convolution(Value x, Value weight, const ConvolutionOptions& options) {
  const auto refuse = [&](absl::string_view why) {
    return Refuse("convolution", {x, weight}, std::string(why));
  };
  const absl::StatusOr<WindowAxes> window = WindowOfWeight(x, weight, options);
  if (!window.ok()) return refuse(window.status().message());
  if (weight.dim(1) != x.dim(1) / options.groups) {
    return refuse("the weight must be [out, in / groups, window...]");
  }
  Sides sides = SidesOf(x);
  for (int i = 0; i < 2; ++i) {
    const int64_t travel = (*window)[i].Travel(sides[i]);
    if (travel < 0) return refuse("the window is larger than the padded image");
    sides[i] = travel / (*window)[i].stride + 1;
  }
  return ApplyConvolution({kOutput, *window}, x, weight, options, weight.dim(0), sides);
}

Value TransposedConvolution(Value x, Value weight, const ConvolutionOptions& options,
                            const std::vector<int64_t>& output_padding) {
  const auto refuse = [&](absl::string_view why) {
    return Refuse("transposed_convolution", {x, weight}, std::string(why));
  };
  absl::StatusOr<WindowAxes> window = WindowOfWeight(x, weight, options);
  if (!window.ok()) return refuse(window.status().message());
  if (weight.dim(0) != x.dim(1) || x.dim(1) == 0) {
    return refuse("the weight must be [in, out / groups, window...], with at least one channel");
  }
  const auto is_allowed = [](int64_t extra) { return extra >= 0 && extra <= kMaxWindowExtent; };
  if ((!output_padding.empty() && std::ssize(output_padding) != x.rank() - 2) ||
      !std::ranges::all_of(output_padding, is_allowed)) {
    return refuse(absl::StrCat("the output padding must have an entry from 0 to ", kMaxWindowExtent,
                               " for each axis"));
  }
  for (size_t i = 0; i < output_padding.size(); ++i) {
    (*window)[2 - output_padding.size() + i].pad_after -= output_padding[i];
  }
  Sides sides = SidesOf(x);
  for (int i = 0; i < 2; ++i) {
    sides[i] = (sides[i] - 1) * (*window)[i].stride - (*window)[i].Travel(0);
    if (sides[i] < 1 || sides[i] > kMaxImageSide) {
      return refuse(absl::StrCat("a side of the result would be ", sides[i],
                                 ", but must be from 1 to ", kMaxImageSide));
    }
  }
  return ApplyConvolution({kInput, *window}, x, weight, options, weight.dim(1) * options.groups,
                          sides);
}

}  // namespace pipeshard
