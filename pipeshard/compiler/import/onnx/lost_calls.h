// PyTorch's calls that have left no node. Only the notes on the nodes that read their results tell
// of them.
#pragma once

#include <map>
#include <string>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

// The exporter's optimizer removes the Identity that stands for a detach. Such a model cannot
// train.
void ReportLostDetach(const GraphProto& graph, ModuleTables& tables);

// A copy between tensors of one type is exported as its source, renamed, and so loses its
// broadcast.
class LostCopies {
 public:
  explicit LostCopies(const GraphProto& graph);

  // Learns the sizes of the input's named dimensions.
  void NoteInput(const std::string& name, const Shape& shape);
  // What `reader` means by its input `name`, which is bound to `value`.
  absl::StatusOr<Value> Restore(const NodeProto& reader, const std::string& name,
                                Value value) const;

 private:
  std::map<std::string, const TypeProto::Shape*> shapes_;  // Of the inputs and the copies.
  std::map<std::string, int64_t> sizes_;
};

}  // namespace pipeshard::onnx
