// The views of an attention kernel or of its gradient, by name.
#pragma once

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// The kernel must have passed CheckKernel, and must outlive this. What it lacks is null.
struct AttentionViews {
  explicit AttentionViews(const proto::Kernel& kernel);

  bool is_gradient() const { return dy != nullptr; }

  const proto::Attention& options;
  const proto::View* dy;
  const proto::View& q;
  const proto::View& k;
  const proto::View& v;
  const proto::View* bias = nullptr;
  // Outputs of the forward pass, and inputs of the gradient.
  const proto::View* y = nullptr;
  const proto::View* statistics = nullptr;
  const proto::View* dq = nullptr;
  const proto::View* dk = nullptr;
  const proto::View* dv = nullptr;
  const proto::View* dbias = nullptr;
};

}  // namespace pipeshard
