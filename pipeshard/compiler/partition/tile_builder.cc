#include "pipeshard/compiler/partition/tile_builder.h"
#include <limits>

namespace pipeshard {

std::vector<int> TileBuilder::Append(std::shared_ptr<const Op> op, std::vector<int> operands,
                                     const std::vector<ValueInfo>& results) {
  for (int operand : operands) NoteUse(operand);
  std::vector<TensorType> types;
  types.reserve(results.size());
  for (const ValueInfo& result : results) types.push_back(result.type);
  const Node& node = module_.Append(std::move(op), std::move(operands), types);
  const bool is_in_task = target_.task != nullptr && !IsSource(node);
  if (is_in_task) target_.task->nodes.push_back(module_.last_node());
  for (size_t i = 0; i < results.size(); ++i) {
    module_.SetLayout(node.results[i], results[i].layout);
    if (is_in_task && target_.runs_once) once_task_of_[node.results[i]] = target_.task;
  }
  return node.results;
}

int TileBuilder::Append(std::shared_ptr<const Op> op, std::vector<int> operands,
                        const ValueInfo& like, const MeshLayout& layout) {
  return Append(std::move(op), std::move(operands),
                {{like.type, WithMesh(like.layout, layout)}})[0];
}

void TileBuilder::NoteUse(int value) {
  const auto maker = once_task_of_.find(value);
  if (maker != once_task_of_.end() && maker->second != target_.task)
    maker->second->kept.insert(value);
}

int TileBuilder::Cast(int value, DType dtype) {
  return Append(PointwiseOpOf(proto::FN_CAST), {value},
                {{{dtype, info(value).type.shape}, info(value).layout}})[0];
}

int TileBuilder::Reshard(int value, const MeshLayout& layout) {
  const std::vector<ReshardStep> path = ReshardPath(LayoutOf(value), layout).value();
  for (const ReshardStep& step : path) value = Apply(value, step);
  return value;
}

int TileBuilder::ReshardBeside(int value, const MeshLayout& layout, Resharding::Kind kind) {
  std::vector<ReshardStep> path = ReshardPath(LayoutOf(value), layout).value();
  if (path.size() != 1 || path[0].change.kind != kind) return Reshard(value, layout);
  path[0].change.runs_beside = true;
  return Apply(value, path[0]);
}

int TileBuilder::Apply(int value, const ReshardStep& step) {
  const AxisLayout before = LayoutOf(value)[OutermostAxis(step.change.axes)];
  if (before == AxisLayout(Partial{Partial::Kind::kLogSumExp}))
    return CombineLogarithms(value, step);
  Resharding change = step.change;
  change.ranks = GroupSize(shape_, change.axes);
  return Append(ReshardOpOf(change), {value}, info(value), step.after);
}

// log(sum(exp(x))) over a group, around the group's largest x. That is kept finite, since a group
// whose tiles are all empty or masked has only minus infinity.
int TileBuilder::CombineLogarithms(int value, const ReshardStep& step) {
  const int lowest =
      Module::IdOf(Scalar(module_, DType::kFloat32, std::numeric_limits<float>::lowest()));
  const int peak = Append(ReshardOpOf(step.change), {value}, info(value), step.after);
  const int largest = Pointwise(proto::FN_MAX, {peak, lowest}, step.after);
  const MeshLayout own = LayoutOf(value);
  const int share =
      Pointwise(proto::FN_EXP, {Pointwise(proto::FN_SUB, {value, largest}, own)}, own);
  const int total =
      Append(ReshardOpOf({.axes = step.change.axes}), {share}, info(value), step.after);
  return Add(largest, Pointwise(proto::FN_LOG, {total}, step.after));
}

int TileBuilder::Pointwise(proto::Function function, std::vector<int> operands,
                           const MeshLayout& layout) {
  const ValueInfo& like = info(operands[0]);
  return Append(PointwiseOpOf(function), std::move(operands), like, layout);
}

int TileBuilder::Scale(int value, double factor) {
  if (factor == 1) return value;
  const int constant = Module::IdOf(Scalar(module_, DType::kFloat32, factor));
  return Pointwise(proto::FN_MUL, {value, constant}, LayoutOf(value));
}

void TileBuilder::AddTerm(int value, int accumulator) {
  NoteUse(value);
  target_.task->terms.emplace(value, accumulator);
}

void TileBuilder::Send(int value) {
  NoteUse(value);
  target_.task->sent.insert(value);
}

}  // namespace pipeshard
