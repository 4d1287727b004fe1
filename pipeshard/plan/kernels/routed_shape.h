// The sizes of a routed product, or of its weights' gradient.
#pragma once

#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// A slot that names this is left out, as one of another tile is.
inline constexpr int64_t kNoExpert = -(int64_t{1} << 31);

inline bool IsRouted(const proto::Kernel& kernel) {
  return kernel.has_routed_product() || kernel.has_routed_weight_gradient();
}

// In kernel.proto's letters. A slot is one of a token's choices, and slots count through the
// tokens.
struct RoutedShape {
  // The kernel must fit its signature.
  explicit RoutedShape(const proto::Kernel& kernel)
      : is_gradient(kernel.has_routed_weight_gradient()),
        x(kernel.inputs(0)),
        weights(is_gradient ? kernel.outputs(0) : kernel.inputs(1)),
        y(is_gradient ? kernel.inputs(1) : kernel.outputs(0)),
        options(is_gradient ? kernel.routed_weight_gradient() : kernel.routed_product()),
        tokens(kernel.inputs(2).shape(0)),
        k(kernel.inputs(2).shape(1)) {}

  int64_t slots() const { return tokens * k; }
  int64_t held() const { return weights.shape(0); }
  int64_t experts() const { return options.has_experts() ? options.experts().size() : held(); }
  int64_t m() const { return weights.shape(1); }
  int64_t n() const { return weights.shape(2); }
  // How many neighbouring slots have one row of `x` or `y`.
  int64_t SlotsOfARow(const proto::View& view) const { return view.shape(1) == k ? 1 : k; }
  bool sums_slots() const { return !is_gradient && y.shape(1) != k; }

  bool is_gradient;
  const proto::View& x;
  const proto::View& weights;
  const proto::View& y;  // Or its gradient.
  const proto::RoutedProduct& options;
  int64_t tokens;
  int64_t k;
};

}  // namespace pipeshard
