#include "pipeshard/compiler/passes/row_order.h"

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/microbatch_builder.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Whether it marked any.
bool MarkInputsThatShowWork(Module& split) {
  std::vector<bool> leads_to_mask(split.value_count());
  for (NodeId id = split.last_node(); id.valid(); --id) {
    const Node& node = split.node(id);
    const auto* product = node.As<Product>();
    if (product != nullptr && product->skips != proto::MatMul::NOTHING)
      leads_to_mask[node.operands[2]] = true;
    if (!leads_to_mask[node.results[0]]) continue;
    for (const int operand : node.operands) leads_to_mask[operand] = true;
  }
  bool has_marked = false;
  for (InputEntry& input : split.tables().inputs) {
    if (!leads_to_mask[input.value] || !IsData(split, split.producer(input.value))) continue;
    input.description.set_shows_work(has_marked = true);
  }
  return has_marked;
}

// All microbatches run the same tasks, so only such an index can tell one's rows from another's.
bool NumbersRows(Module& split, const Node& node) {
  const Value result = split.Handle(node.results[0]);
  return IsFunction(result, proto::FN_INDEX) && IsSplitInTime(result);
}

}  // namespace

Module FreeOrderOfRows(Module split, int64_t batch) {
  if (!MarkInputsThatShowWork(split)) return split;
  bool needs_numbers = false;
  for (const NodeId id : split.node_ids()) needs_numbers |= NumbersRows(split, split.node(id));
  if (!needs_numbers) return split;
  split.set_origin({.name = "row order"});
  const Value order = AddInput(split, kRowOrderSetting, {DType::kInt64, {batch}});
  split.tables().inputs.back().description.set_is_setting(true);
  return Rewriter::Run(split, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    if (!NumbersRows(split, node)) return {};
    MicrobatchBuilder builder(rewriter.target(), batch, /*has_one_microbatch=*/false, nullptr);
    const Value table = rewriter.MapAhead(Module::IdOf(order));
    const Value places =
        builder.Append({node, split.TypesOf(node)}, TimeLayoutOf(split.Handle(node.results[0])))[0];
    return {builder.Apply({places, table}, [](const std::vector<Value>& x) {
      return Take(x[1], x[0], /*axis=*/0, /*wrap_negative=*/false);
    })};
  });
}

}  // namespace pipeshard
