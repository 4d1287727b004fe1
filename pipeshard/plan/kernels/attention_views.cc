#include "pipeshard/plan/kernels/attention_views.h"

#include <algorithm>

namespace pipeshard {

int OptionalAttentionInputs(const proto::Kernel& kernel) {
  const proto::Attention& options = AttentionOptionsOf(kernel);
  return kernel.inputs_size() - (kernel.has_attention() ? 3 : 4) - options.mask_inputs() -
         (options.has_sinks() ? 1 : 0) - (options.has_dropout() ? 3 : 0);
}

AttentionViews::AttentionViews(const proto::Kernel& kernel)
    : options(AttentionOptionsOf(kernel)),
      dy(kernel.has_attention() ? nullptr : &kernel.inputs(0)),
      q(kernel.inputs(is_gradient() ? 1 : 0)),
      k(kernel.inputs(is_gradient() ? 2 : 1)),
      v(kernel.inputs(is_gradient() ? 3 : 2)),
      mask(kernel.inputs().data() + (is_gradient() ? 4 : 3), options.mask_inputs()) {
  int next = (is_gradient() ? 4 : 3) + options.mask_inputs();
  const auto input_if = [&](bool exists) { return exists ? &kernel.inputs(next++) : nullptr; };
  const int optional = OptionalAttentionInputs(kernel);
  bias = input_if(optional % 2 == 1);
  sinks = input_if(options.has_sinks());
  dropout_key = input_if(options.has_dropout());
  dropout_rate = input_if(options.has_dropout());
  dropout_firsts = input_if(options.has_dropout());
  if (!is_gradient()) {
    y = &kernel.outputs(0);
    if (kernel.outputs_size() > 1) statistics = &kernel.outputs(1);
    return;
  }
  y = input_if(optional >= 2);
  statistics = input_if(optional >= 2);
  dq = &kernel.outputs(0);
  dk = &kernel.outputs(1);
  dv = &kernel.outputs(2);
  if (options.has_sinks()) dsinks = &*kernel.outputs().rbegin();
  if (kernel.outputs_size() > (options.has_sinks() ? 4 : 3)) dbias = &kernel.outputs(3);
}

QueryPositions AttentionViews::PositionsAt(const MeshPlace& place) const {
  const Interval tile = place.Tile(options.queries());
  if (tile.size() == 0) return {};
  return {.period = options.queries().size(), .begin = tile.begin, .tile = tile.size()};
}

bool AttentionViews::MaskVariesAlong(int dim) const {
  const auto varies = [dim](const proto::View* view) {
    return view != nullptr && view->shape(dim) > 1 && view->strides(dim) != 0;
  };
  return varies(bias) || std::ranges::any_of(mask, varies);
}

}  // namespace pipeshard
