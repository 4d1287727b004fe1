// The views of an attention kernel or of its gradient, by name.
#pragma once

#include "absl/types/span.h"
#include "pipeshard/plan/kernels/query_positions.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// The kernel must have passed CheckKernel, and must outlive this. What it lacks is null.
struct AttentionViews {
  explicit AttentionViews(const proto::Kernel& kernel);

  bool is_gradient() const { return dy != nullptr; }
  bool is_masked() const { return bias != nullptr || options.has_mask(); }
  QueryPositions PositionsAt(const MeshPlace& place) const;
  // Whether the bias, or the mask's result, may differ along that dimension of the scores.
  bool MaskVariesAlong(int dim) const;

  const proto::Attention& options;
  const proto::View* dy;
  const proto::View& q;
  const proto::View& k;
  const proto::View& v;
  absl::Span<const proto::View* const> mask;  // Its inputs.
  const proto::View* bias = nullptr;
  const proto::View* sinks = nullptr;
  const proto::View* dropout_key = nullptr;
  const proto::View* dropout_rate = nullptr;
  const proto::View* dropout_firsts = nullptr;
  // Outputs of the forward pass, and inputs of the gradient.
  const proto::View* y = nullptr;
  const proto::View* statistics = nullptr;
  const proto::View* dq = nullptr;
  const proto::View* dk = nullptr;
  const proto::View* dv = nullptr;
  const proto::View* dbias = nullptr;
  const proto::View* dsinks = nullptr;
};

inline const proto::Attention& AttentionOptionsOf(const proto::Kernel& kernel) {
  return kernel.has_attention() ? kernel.attention() : kernel.attention_gradient();
}

// Those that no option announces: one for a bias, and two for y and the statistics.
int OptionalAttentionInputs(const proto::Kernel& kernel);

}  // namespace pipeshard
