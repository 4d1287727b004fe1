#include "pipeshard/compiler/ir/rewriter.h"

#include <algorithm>
#include <set>

namespace pipeshard {
namespace {

// Calls `visit` with each value number that the tables hold.
template <typename Tables, typename Visit>
void ForEachValue(Tables& tables, const Visit& visit) {
  for (auto& input : tables.inputs) visit(input.value);
  for (auto& output : tables.outputs) visit(output.value);
  for (auto& state : tables.state) {
    visit(state.value);
    if (state.initial >= 0) visit(state.initial);
    if (state.updated >= 0) visit(state.updated);
  }
}

}  // namespace

Rewriter::Rewriter(const Module& source)
    : source_(source), values_(source.value_count(), -1), nodes_(source.node_count()) {}

Module Rewriter::Run(const Module& source, const Replace& replace) {
  Rewriter rewriter(source);
  for (const NodeId id : source.node_ids()) {
    if (!rewriter.nodes_[id].valid()) rewriter.Visit(id, replace);
  }
  return rewriter.Finish();
}

Value Rewriter::MapAhead(int value) {
  std::set<NodeId> missing;
  for (std::vector open = {value}; !open.empty();) {
    const NodeId id = source_.value(open.back()).node;
    open.pop_back();
    if (nodes_[id].valid() || !missing.insert(id).second) continue;
    open.insert(open.end(), source_.node(id).operands.begin(), source_.node(id).operands.end());
  }
  const Origin origin = target_.origin();
  for (const NodeId id : missing) Visit(id, nullptr);
  target_.set_origin(origin);
  return Map(value);
}

std::vector<Value> Rewriter::Operands(const Node& node) {
  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (int operand : node.operands) operands.push_back(Map(operand));
  return operands;
}

std::vector<Value> Rewriter::Copy(const Node& node) {
  std::vector<int> operands = node.operands;
  for (int& operand : operands) operand = values_[operand];
  const std::vector<TensorType> types = source_.TypesOf(node).results;
  if (source_.value(node.results[0]).layout.IsReplicated()) {
    return target_.Handles(target_.AppendOnce(node.op, std::move(operands), types).results);
  }
  // A tile must stay apart from the whole value, which the same op and operands may give.
  const Node& copy = target_.Append(node.op, std::move(operands), types);
  for (size_t i = 0; i < types.size(); ++i) {
    target_.SetLayout(copy.results[i], source_.value(node.results[i]).layout);
  }
  return target_.Handles(copy.results);
}

bool Rewriter::WasReplacedByOperand(const Node& node) const {
  const int result = values_[node.results[0]];
  return result >= 0 && std::ranges::any_of(
                            node.operands, [&](int operand) { return values_[operand] == result; });
}

void Rewriter::Visit(NodeId id, const Replace& replace) {
  const Node& node = source_.node(id);
  Origin origin = node.origin;
  if (origin.forward_node.valid()) {
    // It then follows the node that made that operand, and helps with the gradient of its result.
    if (WasReplacedByOperand(source_.node(origin.forward_node))) origin.operand = -1;
    origin.forward_node = nodes_[origin.forward_node];
  }
  target_.set_origin(std::move(origin));

  std::vector<Value> results = replace ? replace(*this, node) : std::vector<Value>();
  if (results.empty() || !std::ranges::all_of(results, &Value::valid)) results = Copy(node);
  for (size_t i = 0; i < results.size(); ++i) values_[node.results[i]] = Module::IdOf(results[i]);
  nodes_[id] = target_.value(values_[node.results[0]]).node;
}

Module Rewriter::Finish() {
  target_.tables() = source_.tables();
  ForEachValue(target_.tables(), [&](int& value) { value = values_[value]; });
  for (OutputEntry& name : target_.tables().names) {
    if (name.value >= 0) name.value = values_[name.value];
  }
  if (!source_.status().ok()) target_.Fail(source_.status().message());
  return std::move(target_);
}

Module Prune(const Module& module) {
  ByNode<bool> live(module.node_count());
  const auto keep = [&](int value) { live[module.value(value).node] = true; };
  ForEachValue(module.tables(), keep);
  for (NodeId id = module.last_node(); id.valid(); --id) {
    if (live[id]) std::ranges::for_each(module.node(id).operands, keep);
  }
  Rewriter rewriter(module);
  for (const NodeId id : module.node_ids()) {
    if (live[id]) rewriter.Visit(id, nullptr);
  }
  return rewriter.Finish();
}

}  // namespace pipeshard
