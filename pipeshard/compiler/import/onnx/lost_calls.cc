#include "pipeshard/compiler/import/onnx/lost_calls.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "pipeshard/compiler/import/onnx/file/aten_call.h"
#include "pipeshard/compiler/ops.h"

namespace pipeshard::onnx {
namespace {

// PyTorch names the results of a call "copy", "copy_1" and so on.
bool IsResultOf(absl::string_view call, absl::string_view name) {
  if (!absl::ConsumePrefix(&name, call)) return false;
  return name.empty() ||
         (absl::ConsumePrefix(&name, "_") && std::ranges::all_of(name, absl::ascii_isdigit));
}

}  // namespace

void ReportLostDetach(const GraphProto& graph, ModuleTables& tables) {
  std::set<absl::string_view> present;
  for (const NodeProto& node : graph.node()) {
    const AtenCall call(node);
    present.insert(call.result());
    for (const absl::string_view operand : call.Operands()) {
      if (!IsResultOf("detach", operand) || present.contains(operand)) continue;
      tables.trainable.Update(InvalidArgument(
          tables.model_path,
          " cannot be trained: the exporter's optimizer removed the aten.detach before '",
          NameOf(node), "'; export with optimize=False"));
    }
  }
}

LostCopies::LostCopies(const GraphProto& graph) {
  for (const ValueInfoProto& info : graph.input())
    shapes_[info.name()] = &info.type().tensor_type().shape();
  for (const ValueInfoProto& info : graph.value_info()) {
    if (IsResultOf("copy", info.name())) shapes_[info.name()] = &info.type().tensor_type().shape();
  }
}

void LostCopies::NoteInput(const std::string& name, const Shape& shape) {
  const auto& dims = shapes_.at(name)->dim();
  for (int axis = 0; axis < dims.size() && axis < std::ssize(shape); ++axis) {
    if (!dims[axis].dim_param().empty()) sizes_[dims[axis].dim_param()] = shape[axis];
  }
}

absl::StatusOr<Value> LostCopies::Restore(const NodeProto& reader, const std::string& name,
                                          Value value) const {
  if (!IsResultOf("copy", name) || !shapes_.contains(name)) return value;
  const std::vector<absl::string_view> operands = AtenCall(reader).Operands();
  if (std::ranges::count(operands, name) == 0) return value;  // It reads the source.
  const auto& dims = shapes_.at(name)->dim();
  Shape shape;
  for (int axis = 0; axis < dims.size(); ++axis) {
    const int64_t own = value.dim(axis - dims.size());
    const auto named = sizes_.find(dims[axis].dim_param());
    if (!dims[axis].has_dim_value() && named == sizes_.end() && own == 1) {
      return InvalidArgument("the export has lost the shape of the aten.copy '", name,
                             "'; expand its source before copying it");
    }
    shape.push_back(dims[axis].has_dim_value() ? dims[axis].dim_value()
                    : named != sizes_.end()    ? named->second
                                               : own);
  }
  return Broadcast(value, shape);
}

}  // namespace pipeshard::onnx
