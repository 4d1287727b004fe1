#include "pipeshard/plan/kernels/attention_views.h"

namespace pipeshard {

AttentionViews::AttentionViews(const proto::Kernel& kernel)
    : options(kernel.has_attention() ? kernel.attention() : kernel.attention_gradient()),
      dy(kernel.has_attention() ? nullptr : &kernel.inputs(0)),
      q(kernel.inputs(is_gradient() ? 1 : 0)),
      k(kernel.inputs(is_gradient() ? 2 : 1)),
      v(kernel.inputs(is_gradient() ? 3 : 2)) {
  const auto output = [&](int i) {
    return i < kernel.outputs_size() ? &kernel.outputs(i) : nullptr;
  };
  const int first_optional = is_gradient() ? 4 : 3;
  const int optional = kernel.inputs_size() - first_optional;
  if (optional % 2 == 1) bias = &kernel.inputs(first_optional);
  if (!is_gradient()) {
    y = output(0);
    statistics = output(1);
    return;
  }
  if (optional >= 2) {
    y = &kernel.inputs().rbegin()[1];
    statistics = &kernel.inputs().rbegin()[0];
  }
  dq = output(0);
  dk = output(1);
  dv = output(2);
  dbias = output(3);
}

}  // namespace pipeshard
