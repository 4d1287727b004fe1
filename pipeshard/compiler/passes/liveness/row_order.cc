#include "pipeshard/compiler/passes/liveness/row_order.h"

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

bool OnlyDrawsWith(const Node& node, int operand) {
  if (const auto* attending = node.As<Attending>()) {
    const int first = node.origin.role == Role::kForward ? 0 : 1;
    return attending->has_dropout && operand >= first + attending->dropout_index();
  }
  const auto* pointwise = node.As<PointwiseFunction>();
  return pointwise != nullptr && (pointwise->function == proto::FN_RANDOM_UNIFORM ||
                                  pointwise->function == proto::FN_RANDOM_NORMAL);
}

// All microbatches run the same tasks, so only an index can tell one's rows from another's.
bool DependsOnRowNumbers(const Module& split) {
  std::vector<bool> has_numbers(split.value_count());
  for (const NodeId id : split.node_ids()) {
    const Node& node = split.node(id);
    const auto* pointwise = node.As<PointwiseFunction>();
    const ValueInfo& result = split.value(node.results[0]);
    bool takes_numbers = pointwise != nullptr && pointwise->function == proto::FN_INDEX &&
                         !result.layout.IsReplicated();
    for (int i = 0; i < std::ssize(node.operands); ++i)
      takes_numbers |= has_numbers[node.operands[i]] && !OnlyDrawsWith(node, i);
    if (takes_numbers && result.type.dtype != DType::kInt64) return true;
    for (const int value : node.results) has_numbers[value] = takes_numbers;
  }
  return false;
}

}  // namespace

void MarkInputsThatShowWork(Module& split) {
  if (DependsOnRowNumbers(split)) return;
  std::vector<bool> leads_to_mask(split.value_count());
  for (NodeId id = split.last_node(); id.valid(); --id) {
    const Node& node = split.node(id);
    const auto* product = node.As<Product>();
    if (product != nullptr && product->skips != proto::MatMul::NOTHING)
      leads_to_mask[node.operands[2]] = true;
    if (!leads_to_mask[node.results[0]]) continue;
    for (const int operand : node.operands) leads_to_mask[operand] = true;
  }
  for (InputEntry& input : split.tables().inputs) {
    input.description.set_shows_work(leads_to_mask[input.value] &&
                                     IsData(split, split.producer(input.value)));
  }
}

}  // namespace pipeshard
