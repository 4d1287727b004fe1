#include "pipeshard/compiler/graph.h"

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

// Each element's row-major position, as a sum over the dimensions, so that a device computes only
// its own tile.
Value Positions(Module& module, const Shape& shape) {
  const Shape strides = DenseStrides(shape);
  Value positions = Scalar(module, DType::kInt64, 0);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    Shape line(shape.size(), 1);
    line[dim] = shape[dim];
    positions = positions + Iota(module, line) * static_cast<double>(strides[dim]);
  }
  return positions;
}

Value Draw(Module& module, const std::string& name, const Shape& shape, Initializer initializer) {
  const Value mean = Scalar(module, DType::kFloat32, initializer.mean);
  if (initializer.deviation == 0) return Broadcast(mean, shape);
  // 48 bits, so that the reference's doubles hold the sum with any 32-bit seed exactly.
  const auto name_key = static_cast<double>(Fingerprint(name) >> 16);
  const Value key = AddSetting(module, kSeedSetting, DType::kInt64) + name_key;
  const Value normal =
      Pointwise(proto::FN_RANDOM_NORMAL, {key, Positions(module, shape)}, DType::kFloat32);
  return normal * initializer.deviation + mean;
}

}  // namespace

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

absl::Status Graph::status() const { return module_->status(); }
std::vector<std::string> Graph::warnings() const { return module_->tables().warnings; }
std::string Graph::ToString() const { return module_->ToString(); }

Module& ModuleOf(const Graph& graph) { return *graph.module_; }

}  // namespace pipeshard
