#include "pipeshard/compiler/ops/evaluate.h"

#include <set>

#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/float8.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/state/state_reader.h"

namespace pipeshard {
namespace {

// The nodes that `value` needs, in an order in which they can run. `visit` sees each value once;
// where it returns false, the search goes no further back.
std::set<NodeId> Ancestors(const Module& module, int value, const std::function<bool(int)>& visit) {
  std::set<NodeId> nodes;
  std::vector<int> open = {value};
  while (!open.empty()) {
    const int next = open.back();
    open.pop_back();
    if (nodes.contains(module.value(next).node) || !visit(next)) continue;
    nodes.insert(module.value(next).node);
    const std::vector<int>& operands = module.producer(next).operands;
    open.insert(open.end(), operands.begin(), operands.end());
  }
  return nodes;
}

bool VariesAtRunTime(const Module& module, const Node& node) {
  const auto* state = node.As<StateSource>();
  if (state == nullptr) return node.As<InputSource>() != nullptr;
  return module.tables().state[state->index].description.kind() != proto::State::MODEL_BUFFER;
}

float AsStored(float value, DType dtype) {
  if (dtype == DType::kFloat8E4M3) return static_cast<float>(Float8E4M3(value));
  if (dtype == DType::kFloat8E5M2) return static_cast<float>(Float8E5M2(value));
  return dtype == DType::kBFloat16 ? static_cast<float>(BFloat16(value)) : value;
}

}  // namespace

void RoundToType(Array& array) {
  if (!IsFloat(array.type.dtype)) return;
  for (double& value : array.values) value = AsStored(static_cast<float>(value), array.type.dtype);
}

absl::StatusOr<Array> Evaluator::Evaluate(int value) {
  for (const NodeId node :
       Ancestors(module_, value, [&](int id) { return !known_.contains(id); })) {
    RETURN_IF_ERROR(EvaluateNode(module_.node(node)));
  }
  return known_.at(value);
}

absl::Status Evaluator::EvaluateNode(const Node& node) {
  if (node.As<InputSource>() != nullptr || node.As<StateSource>() != nullptr) {
    ASSIGN_OR_RETURN(Array array, sources_(node));
    known_[node.results[0]] = std::move(array);
    return absl::OkStatus();
  }
  Operands operands;
  for (int operand : node.operands) operands.push_back(&known_.at(operand));
  std::vector<Array> results;
  results.reserve(node.results.size());
  for (int result : node.results) results.emplace_back(module_.value(result).type);
  RETURN_IF_ERROR(node.op->Evaluate(operands, results));
  for (size_t i = 0; i < results.size(); ++i) {
    if (precision_ == Precision::kDevice) RoundToType(results[i]);
    known_[node.results[i]] = std::move(results[i]);
  }
  return absl::OkStatus();
}

std::optional<Array> ConstantValue(Value value, int64_t max_elements) {
  if (!value.valid()) return std::nullopt;
  const Module& module = Module::Of(value);
  bool possible = true;
  Ancestors(module, Module::IdOf(value), [&](int id) {
    possible = possible && !VariesAtRunTime(module, module.producer(id)) &&
               NumElements(module.value(id).type.shape) <= max_elements;
    return possible;
  });
  if (!possible) return std::nullopt;

  StateReader reader(module.tables().model_path);
  const auto read_buffer = [&](const Node& node) -> absl::StatusOr<Array> {
    const proto::State& state = module.tables().state[node.As<StateSource>()->index].description;
    ASSIGN_OR_RETURN(const Tensor flat, reader.Read(state, {0, NumElements(state.shape())}));
    Array array(flat);
    array.type = module.value(node.results[0]).type;
    return array;
  };
  absl::StatusOr<Array> array =
      Evaluator(module, read_buffer, Evaluator::Precision::kDevice).Evaluate(Module::IdOf(value));
  return array.ok() ? std::optional(*std::move(array)) : std::nullopt;
}

}  // namespace pipeshard
