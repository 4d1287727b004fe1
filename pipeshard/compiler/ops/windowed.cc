#include "pipeshard/compiler/ops/windowed.h"

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"

namespace pipeshard {

absl::StatusOr<WindowAxes> WindowOver(Value x, const Shape& sizes, const Sliding& sliding) {
  if (x.dtype() != DType::kFloat32) return InvalidArgument("it takes floats");
  const int count = x.rank() - 2;
  if (count != 1 && count != 2) {
    return InvalidArgument("only one or two axes may follow the batch and the channels");
  }
  if (std::ssize(sizes) != count) return InvalidArgument("the window must have ", count, " axes");
  WindowAxes window;
  for (const auto& [list, member] :
       {std::pair(&sizes, &WindowAxis::size), std::pair(&sliding.strides, &WindowAxis::stride),
        std::pair(&sliding.dilations, &WindowAxis::dilation),
        std::pair(&sliding.pads_before, &WindowAxis::pad_before),
        std::pair(&sliding.pads_after, &WindowAxis::pad_after)}) {
    if (list->empty()) continue;
    if (std::ssize(*list) != count) {
      return InvalidArgument("the strides, dilations and pads must each have ", count, " entries");
    }
    for (int i = 0; i < count; ++i) window[2 - count + i].*member = (*list)[i];
  }
  for (const WindowAxis& axis : window) {
    if (!axis.IsWithinLimits() || axis.pad_before < 0 || axis.pad_after < 0) {
      return InvalidArgument("the window's extent, strides and dilations must be from 1 to ",
                             kMaxWindowExtent, ", and its pads from 0 to that");
    }
  }
  if (std::ranges::max(SidesOf(x)) > kMaxImageSide || std::ranges::min(SidesOf(x)) == 0) {
    return InvalidArgument("each side of an image must be from 1 to ", kMaxImageSide);
  }
  return window;
}

Sides SidesOf(Value x) { return {x.rank() == 4 ? x.dim(2) : 1, x.dim(-1)}; }

Shape ImageLike(Value x, int64_t channels, const Sides& sides) {
  if (x.rank() == 3) return {x.dim(0), channels, sides[1]};
  return {x.dim(0), channels, sides[0], sides[1]};
}

std::string WindowToString(const WindowAxes& window) {
  const auto& [down, along] = window;
  return absl::StrFormat("%dx%d,stride=%dx%d,dilation=%dx%d,pad=%d:%dx%d:%d", down.size, along.size,
                         down.stride, along.stride, down.dilation, along.dilation, down.pad_before,
                         down.pad_after, along.pad_before, along.pad_after);
}

std::vector<Tap> TapsAt(const WindowAxes& window, const Shape& input, const Shape& output,
                        int64_t position) {
  const auto& [down, along] = window;
  const int64_t height = input[input.size() - 2];
  const int64_t width = input.back();
  std::vector<Tap> taps;
  for (int64_t tap = 0; tap < down.size * along.size; ++tap) {
    const int64_t row = down.Source(position / output.back(), tap / along.size);
    const int64_t column = along.Source(position % output.back(), tap % along.size);
    if (row >= 0 && row < height && column >= 0 && column < width) {
      taps.push_back({tap, row * width + column});
    }
  }
  return taps;
}

void EmitInFloat32(Emitter& emitter, const proto::Kernel& kernel,
                   const std::vector<Shape>& operands, const Shape& result) {
  std::vector<Strided> inputs;
  for (int i = 0; i < std::ssize(operands); ++i) {
    Strided input = emitter.Operand(i);
    if (input.dtype != DType::kFloat32) {
      const Strided widened = emitter.Allocate({DType::kFloat32, input.shape});
      emitter.Copy(input, widened);
      input = widened;
    }
    inputs.push_back(emitter.Dense(input, operands[i]));
  }
  const Strided output = emitter.Result(0, result);
  if (output.dtype == DType::kFloat32) return emitter.Emit(kernel, inputs, {output});
  const Strided wide = emitter.Allocate({DType::kFloat32, result});
  emitter.Emit(kernel, inputs, {wide});
  emitter.Copy(wide, output);
}

}  // namespace pipeshard
