// The compiler's intermediate form: nodes in an order in which they can run, over numbered values.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/ir/op.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// A node of a module. Its results are values, which are numbered apart.
using NodeId = Id<struct NodeTag>;
template <typename T>
using ByNode = IdVector<NodeId, T>;

enum class Role { kForward, kBackward, kOptimizer };

// Where a node comes from.
struct Origin {
  std::string name;
  Role role = Role::kForward;
  NodeId forward_node = {};  // For a backward node: the one whose stage it follows.
  int operand = -1;          // And the operand of that node whose gradient it helps to make.
};

struct Node {
  std::shared_ptr<const Op> op;
  std::vector<int> operands;
  std::vector<int> results;
  Origin origin;

  // The op's attributes, if they are of this type.
  template <typename Attributes>
  const Attributes* As() const {
    const auto* match = dynamic_cast<const OpWith<Attributes>*>(op.get());
    return match == nullptr ? nullptr : &match->attributes();
  }
};

struct ValueInfo {
  TensorType type;  // Of the whole value.
  Layout layout;
  NodeId node = {};
};

struct InputEntry {
  proto::Input description;
  int value = -1;
};

struct StateEntry {
  proto::State description;  // Without locations, unless an earlier plan has placed it.
  int value = -1;            // At the start of a step.
  int initial = -1;          // If the devices make the first value.
  int updated = -1;          // At the end of a step, if it changes.
};

struct OutputEntry {
  std::string name;
  int value = -1;
};

struct ModuleTables {
  std::vector<InputEntry> inputs;
  std::vector<StateEntry> state;
  std::vector<OutputEntry> outputs;
  std::vector<OutputEntry> names;  // They keep no value alive; one that is gone has the number -1.
  std::string model_path;          // Absolute; empty for a graph that was built in code.
  uint64_t model_fingerprint = 0;
  absl::Status trainable;  // Why the model must not be trained, if there is a reason.
  std::vector<std::string> warnings;
  // These two go into the plan.
  std::map<std::string, std::string> model_facts;
  bool needs_whole_batches = false;
  Graph::Builder builder;  // Empty if the shapes are fixed.
  int dropouts = 0;
  bool skips_rows = false;  // Whether SkipDeadRows has added masks.
  // Once the batch is split: why backward passes wait for all forward passes. Empty if they do not.
  std::string join;
  // If an earlier plan has placed the state: the size of each mesh's buffer of it, if it has one.
  ByMesh<std::optional<int64_t>> state_buffer_bytes;

  bool has_placed_state() const { return !state_buffer_bytes.empty(); }
};

// Values refer to their module by address, so moving one invalidates them. Numbers stay.
class Module {
 public:
  static Module& Of(Value value) { return *value.module_; }
  static int IdOf(Value value) { return value.id_; }
  Value Handle(int value) { return {this, value}; }
  std::vector<Value> Handles(const std::vector<int>& values);

  int node_count() const { return static_cast<int>(nodes_.size()); }
  int value_count() const { return static_cast<int>(values_.size()); }
  IdRange<NodeId> node_ids() const { return IdRange<NodeId>(nodes_.size()); }
  NodeId last_node() const { return NodeId(node_count() - 1); }
  const Node& node(NodeId id) const { return nodes_[id.value()]; }
  const ValueInfo& value(int id) const { return values_[id]; }
  const Node& producer(int value) const { return node(values_[value].node); }
  OpTypes TypesOf(const Node& node) const;
  // How often each value is an operand, an output or an update.
  std::vector<int> CountUses() const;

  ModuleTables& tables() { return tables_; }
  const ModuleTables& tables() const { return tables_; }

  // New nodes get this origin.
  void set_origin(Origin origin) { origin_ = std::move(origin); }
  const Origin& origin() const { return origin_; }

  // Appends a node exactly as given. Ops use Emit, which simplifies first.
  const Node& Append(std::shared_ptr<const Op> op, std::vector<int> operands,
                     const std::vector<TensorType>& results);
  // The same, unless an equal node exists for the same role and forward node.
  const Node& AppendOnce(std::shared_ptr<const Op> op, std::vector<int> operands,
                         const std::vector<TensorType>& results);
  void SetLayout(int value, Layout layout) { values_[value].layout = std::move(layout); }

  // Records the first mistake, and returns an invalid value.
  template <typename... Parts>
  Value Fail(const Parts&... parts) {
    status_.Update(InvalidArgument(parts...));
    return {};
  }
  const absl::Status& status() const { return status_; }
  // For an importer that goes on after a mistake.
  absl::Status TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

  // "%2 = matmul %0 %1 : float32[8,4]", a line for each node.
  std::string ToString() const;

 private:
  std::deque<Node> nodes_;
  std::deque<ValueInfo> values_;
  std::unordered_map<std::string, int> node_by_key_;
  ModuleTables tables_;
  Origin origin_;
  absl::Status status_;
};

Module& ModuleOf(const Graph& graph);

// The attributes of the op that made `value`, if it is valid and they are of this type.
template <typename Attributes>
const Attributes* Match(Value value) {
  if (!value.valid()) return nullptr;
  return Module::Of(value).producer(Module::IdOf(value)).As<Attributes>();
}

// An operand of the node that made `value`.
Value OperandOf(Value value, int index = 0);

}  // namespace pipeshard
