// The PyTorch call that an ONNX node is part of, as the exporter notes it on the node.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

inline constexpr absl::string_view kAtenAttention = "scaled_dot_product_attention";

// It refers to the node's text.
class AtenCall {
 public:
  explicit AtenCall(const NodeProto& node);

  // As in "clamp". Empty if the node has no note, as from other exporters.
  absl::string_view name() const { return name_; }
  absl::string_view overload() const { return overload_; }

  // PyTorch's names for the call's result, and for the tensors among its arguments.
  absl::string_view result() const;
  std::vector<absl::string_view> Operands() const;

  // As Python prints it. Nothing if it is left out or None, or if the file has no arguments.
  std::optional<absl::string_view> Argument(int index, absl::string_view keyword) const;
  // False and True are 0 and 1.
  absl::StatusOr<double> Number(int index, absl::string_view keyword, double absent) const;

 private:
  absl::string_view name_;
  absl::string_view overload_;
  absl::string_view text_;
};

// The module's path and the op, as in "layers.3.mlp/linear_5", if the exporter gave them.
std::string NameOf(const NodeProto& node);

}  // namespace pipeshard::onnx
