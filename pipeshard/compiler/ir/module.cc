#include "pipeshard/compiler/ir/module.h"

#include "absl/strings/str_join.h"

namespace pipeshard {

std::vector<Value> Module::Handles(const std::vector<int>& values) {
  std::vector<Value> handles;
  handles.reserve(values.size());
  for (int id : values) handles.push_back(Handle(id));
  return handles;
}

OpTypes Module::TypesOf(const Node& node) const {
  OpTypes types;
  for (int operand : node.operands) types.operands.push_back(values_[operand].type);
  for (int result : node.results) types.results.push_back(values_[result].type);
  return types;
}

std::vector<int> Module::CountUses() const {
  std::vector<int> uses(values_.size());
  for (const Node& node : nodes_) {
    for (int operand : node.operands) ++uses[operand];
  }
  for (const OutputEntry& output : tables_.outputs) ++uses[output.value];
  for (const StateEntry& state : tables_.state) {
    if (state.updated >= 0) ++uses[state.updated];
  }
  return uses;
}

const Node& Module::Append(std::shared_ptr<const Op> op, std::vector<int> operands,
                           const std::vector<TensorType>& results) {
  Node node = {std::move(op), std::move(operands), {}, origin_};
  for (const TensorType& type : results) {
    node.results.push_back(value_count());
    values_.push_back({.type = type, .node = NodeId(node_count())});
  }
  return nodes_.emplace_back(std::move(node));
}

const Node& Module::AppendOnce(std::shared_ptr<const Op> op, std::vector<int> operands,
                               const std::vector<TensorType>& results) {
  std::string key = absl::StrCat(op->ToString(), "|", absl::StrJoin(operands, ","), "|",
                                 static_cast<int>(origin_.role), "|", origin_.forward_node.value());
  for (const TensorType& type : results) absl::StrAppend(&key, type.ToString());
  const auto [entry, is_new] = node_by_key_.emplace(std::move(key), node_count());
  return is_new ? Append(std::move(op), std::move(operands), results) : nodes_[entry->second];
}

std::string Module::ToString() const {
  std::string text;
  for (const Node& node : nodes_) {
    absl::StrAppend(&text, "%", absl::StrJoin(node.results, " %"), " = ", node.op->ToString());
    for (int operand : node.operands) absl::StrAppend(&text, " %", operand);
    absl::StrAppend(&text, " :");
    for (int result : node.results) {
      const std::string layout = values_[result].layout.ToString();
      absl::StrAppend(&text, " ", values_[result].type.ToString(), layout == "{}" ? "" : layout);
    }
    absl::StrAppend(&text, "\n");
  }
  for (const OutputEntry& output : tables_.outputs) {
    absl::StrAppend(&text, "output ", output.name, " %", output.value, "\n");
  }
  return text;
}

Value OperandOf(Value value, int index) {
  Module& module = Module::Of(value);
  return module.Handle(module.producer(Module::IdOf(value)).operands.at(index));
}

}  // namespace pipeshard
