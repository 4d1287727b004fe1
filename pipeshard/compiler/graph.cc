#include "pipeshard/compiler/graph.h"

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/random.h"

namespace pipeshard {

const TensorType& Value::type() const {
  static const TensorType kScalar;
  return valid() ? module_->value(id_).type : kScalar;
}

int64_t Value::dim(int axis) const {
  if (axis < -rank() || axis >= rank()) return 1;
  return shape()[axis < 0 ? axis + rank() : axis];
}

Graph::Graph() : module_(std::make_shared<Module>()) {}

Value Graph::Input(const std::string& name, const TensorType& type) {
  return AddInput(*module_, name, {ComputeType(type.dtype), type.shape});
}

Value Graph::Weight(const std::string& name, const Shape& shape, Initializer initializer) {
  const Value weight =
      AddState(*module_, name, proto::State::TRAINED_WEIGHT, {DType::kFloat32, shape});
  if (!weight.valid()) return {};
  EntryOf(weight).initial = Module::IdOf(Draw(*module_, name, shape, initializer));
  EntryOf(weight).description.set_saved(true);
  // Ops have no names here, so each goes by the weight that was declared last.
  module_->set_origin({.name = name});
  return weight;
}

Value Graph::Constant(const Tensor& tensor) { return AddConstant(*module_, Array(tensor)); }

void Graph::Output(const std::string& name, Value value) {
  if (!value.valid() || &Module::Of(value) != module_.get()) {
    module_->Fail("output '", name, "' is not a value of this graph");
    return;
  }
  module_->tables().outputs.push_back({name, Module::IdOf(value)});
}

Value Graph::Name(const std::string& name, Value value) {
  if (!value.valid() || &Module::Of(value) != module_.get()) {
    return module_->Fail("'", name, "' is not a value of this graph");
  }
  module_->tables().names.push_back({name, Module::IdOf(value)});
  return value;
}

void Graph::ForOtherShapes(Builder build) { module_->tables().builder = std::move(build); }

absl::Status Graph::status() const { return module_->status(); }
std::vector<std::string> Graph::warnings() const { return module_->tables().warnings; }
std::string Graph::ToString() const { return module_->ToString(); }

Module& ModuleOf(const Graph& graph) { return *graph.module_; }

}  // namespace pipeshard
