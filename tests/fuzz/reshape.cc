#include "tests/fuzz/reshape.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::fuzz {
namespace {

const onnx::OpTable::value_type& AnyOp(Mutator& mutator) {
  const onnx::OpTable& ops = onnx::AllOps();
  return *std::next(ops.begin(), static_cast<ptrdiff_t>(mutator.Below(ops.size())));
}

// One that the node at `place` may read, or the empty one of an input that is left out.
std::string AnyName(const onnx::GraphProto& graph, int place, Mutator& mutator) {
  std::vector<std::string> names = {""};
  for (const auto& input : graph.input()) names.push_back(input.name());
  for (const auto& tensor : graph.initializer()) names.push_back(tensor.name());
  for (int i = 0; i < place; ++i) {
    names.insert(names.end(), graph.node(i).output().begin(), graph.node(i).output().end());
  }
  return names[mutator.Below(names.size())];
}

// Changes a number, or else adds or drops the last one of a list.
void ChangeIntegers(onnx::TensorProto& tensor, Mutator& mutator) {
  std::string& bytes = *tensor.mutable_raw_data();
  const size_t count = bytes.size() / sizeof(int64_t);
  if (count > 0 && mutator.Below(4) > 0) {
    char* const place = &bytes[mutator.Below(count) * sizeof(int64_t)];
    int64_t number = 0;
    std::memcpy(&number, place, sizeof(number));
    number = mutator.NearOrExtreme(number);
    std::memcpy(place, &number, sizeof(number));
    return;
  }
  const size_t new_count = count > 0 && mutator.Below(2) == 0 ? count - 1 : count + 1;
  bytes.resize(new_count * sizeof(int64_t));
  tensor.clear_dims();
  tensor.add_dims(static_cast<int64_t>(new_count));
}

std::vector<onnx::TensorProto*> IntegerConstants(onnx::GraphProto& graph) {
  constexpr int kInt64 = 7;
  std::vector<onnx::TensorProto*> tensors;
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) tensors.push_back(&tensor);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
    }
  }
  std::erase_if(tensors, [](const auto* tensor) { return tensor->data_type() != kInt64; });
  return tensors;
}

// The new node takes the input, and gives its result in place of it.
void InsertBefore(onnx::GraphProto& graph, int place, std::string& input, Mutator& mutator) {
  const auto& [name, op] = AnyOp(mutator);
  onnx::NodeProto& added = *graph.add_node();
  added.set_op_type(name);
  for (int i = 0; i < op.min_inputs; ++i) {
    added.add_input(i == 0 ? input : AnyName(graph, place, mutator));
  }
  input = absl::StrCat("added_", graph.node_size());
  added.add_output(input);
  for (int i = graph.node_size() - 1; i > place; --i) graph.mutable_node()->SwapElements(i, i - 1);
}

}  // namespace

void ResizeKernel(google::protobuf::Message& message, Mutator& mutator) {
  auto& kernel = static_cast<proto::Kernel&>(message);
  std::vector<proto::View*> views;
  std::vector<int64_t> sizes;
  for (auto* list : {kernel.mutable_inputs(), kernel.mutable_outputs()}) {
    for (proto::View& view : *list) {
      views.push_back(&view);
      sizes.insert(sizes.end(), view.shape().begin(), view.shape().end());
    }
  }
  if (sizes.empty()) return;
  constexpr std::array<int64_t, 12> kEdges = {0, 0, 1, 2, 3, 7, 15, 17, 31, 33, 129, 1025};
  const int64_t old_size = sizes[mutator.Below(sizes.size())];
  const int64_t new_size = kEdges[mutator.Below(kEdges.size())];
  for (proto::View* view : views) {
    if (std::ranges::count(view->shape(), old_size) == 0) continue;
    std::ranges::replace(*view->mutable_shape(), old_size, new_size);
    if (!CheckShape(view->shape()).ok()) continue;
    const Shape strides = DenseStrides(view->shape());
    view->mutable_strides()->Assign(strides.begin(), strides.end());
  }
}

void RewireModel(google::protobuf::Message& message, Mutator& mutator) {
  onnx::GraphProto& graph = *static_cast<onnx::ModelProto&>(message).mutable_graph();
  const std::vector<onnx::TensorProto*> integers = IntegerConstants(graph);
  if (!integers.empty() && mutator.Below(3) == 0) {
    return ChangeIntegers(*integers[mutator.Below(integers.size())], mutator);
  }
  if (graph.node().empty()) return;
  const auto place = static_cast<int>(mutator.Below(graph.node_size()));
  onnx::NodeProto& node = *graph.mutable_node(place);
  if (mutator.Below(4) == 0) return node.set_op_type(AnyOp(mutator).first);
  if (node.input().empty() || mutator.Below(8) == 0) {
    return node.add_input(AnyName(graph, place, mutator));
  }
  std::string& input = *node.mutable_input(static_cast<int>(mutator.Below(node.input_size())));
  if (mutator.Below(2) == 0) return InsertBefore(graph, place, input, mutator);
  input = AnyName(graph, place, mutator);
}

}  // namespace pipeshard::fuzz
