#include "pipeshard/compiler/lowering/task_writer.h"

#include <algorithm>

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

// A longer chain of pointwise nodes is stored halfway, which bounds a program and the work that
// several users of the chain repeat.
constexpr int kMaxFusedDepth = 24;

std::optional<double> UniformValue(const Module& module, int value) {
  const Node* node = &module.producer(value);
  if (node->As<Broadcasting>() != nullptr) node = &module.producer(node->operands[0]);
  const auto* constant = node->As<ConstantSource>();
  if (constant == nullptr || constant->array.size() != 1) return std::nullopt;
  return constant->array[0];
}

// Whether it has the form of GeluTanh, x * sigmoid(x * y), with that value as x.
bool IsGeluOf(const Module& module, const Node& node, int x) {
  const auto applies = [](const Node& each, proto::Function function) {
    const auto* pointwise = each.As<PointwiseFunction>();
    return pointwise != nullptr && pointwise->function == function;
  };
  const auto is_gate = [&](int value) {
    const Node& gate = module.producer(value);
    if (!applies(gate, proto::FN_SIGMOID)) return false;
    const Node& inner = module.producer(gate.operands[0]);
    return applies(inner, proto::FN_MUL) && std::ranges::count(inner.operands, x) == 1;
  };
  return applies(node, proto::FN_MUL) && std::ranges::any_of(node.operands, is_gate);
}

Strided WithShape(const Strided& dense, const Shape& shape) {
  return dense.Reshaped(shape).value();
}

}  // namespace

void TaskWriter::Zero(int accumulator) {
  const Strided target = View(accumulator);
  FusedProgram program(target.shape);
  program.Store(program.Constant(target.dtype, 0), target);
  Append(std::move(program).Finish());
}

void TaskWriter::JoinBatch(const Node& collective) {
  task_.is_bucket = true;
  node_ = &collective;
  types_ = tile_.TypesOf(environment_.module, collective);
  target_ = View(collective.results[0]);
  collective.op->Lower(*this);
  target_.reset();
  if (task_.kernels.size() < 2) return;
  proto::Collective& last = *task_.kernels.back().kernel.mutable_collective();
  last.set_joins_previous(last.tiles().axes() ==
                          task_.kernels.rbegin()[1].kernel.collective().tiles().axes());
}

void TaskWriter::Write(const TaskContents& contents) {
  std::multimap<int, int> terms = contents.terms;
  for (const NodeId id : contents.nodes) {
    const Node& node = environment_.module.node(id);
    WriteNode(node, contents, terms);
    for (int result : node.results) {
      if (contents.kept.contains(result)) View(result);
      while (auto term = terms.extract(result)) AddTerm(result, term.mapped());
    }
    task_.kernels_after.push_back(static_cast<int>(task_.kernels.size()));
  }
  for (const auto& [value, sum] : terms) AddTerm(value, sum);
  task_.kernels_after.back() = static_cast<int>(task_.kernels.size());
}

void TaskWriter::WriteNode(const Node& node, const TaskContents& contents,
                           std::multimap<int, int>& terms) {
  node_ = &node;
  if (node.As<PointwiseFunction>() != nullptr) return Defer(node);
  const int result = node.results.back();  // Quantizing's is its amax.
  accumulates_ = (node.op->CanAccumulate() || IsQuantizing(node)) &&
                 environment_.uses[result] == 0 && terms.count(result) == 1 &&
                 !contents.sent.contains(result);
  if (accumulates_) target_ = View(terms.extract(result).mapped());
  types_ = tile_.TypesOf(environment_.module, node);
  node.op->Lower(*this);
  target_.reset();
  accumulates_ = false;
}

void TaskWriter::Defer(const Node& node) {
  const bool adds = node.As<PointwiseFunction>()->function == proto::FN_ADD;
  int depth = 0;
  for (int operand : node.operands) {
    if (!adds && IsSumOfProducts(environment_.module, operand)) View(operand);
    // cuBLASLt can add a bias, store that sum, and apply GELU to it as well.
    if (environment_.is_for_gpus &&
        environment_.module.value(operand).type.dtype == DType::kBFloat16 &&
        IsGeluOf(environment_.module, node, operand)) {
      View(operand);
    }
    const auto waiting = bindings_.waiting.find(operand);
    if (waiting != bindings_.waiting.end()) depth = std::max(depth, waiting->second);
  }
  bindings_.waiting[node.results[0]] = depth + 1;
  if (depth >= kMaxFusedDepth) View(node.results[0]);
}

void TaskWriter::AddTerm(int value, int sum) {
  const Strided total = WithShape(View(sum), TypeOf(value).shape);
  FusedProgram program(total.shape);
  Terms known;
  const FusedProgram::Term term = Fuse(value, program, known);
  program.Store(program.Apply(proto::FN_ADD, total.dtype, {program.Load(total), term}), total);
  Append(std::move(program).Finish());
}

void TaskWriter::Store(const std::vector<std::pair<int, Strided>>& targets) {
  FusedProgram program(targets.front().second.shape);
  Terms known;
  for (const auto& [value, target] : targets) program.Store(Fuse(value, program, known), target);
  Append(std::move(program).Finish());
  for (const auto& [value, target] : targets) {
    if (bindings_.waiting.erase(value) > 0) bindings_.views[value] = target;
  }
}

void TaskWriter::Export(int value, Address address) {
  const TensorType type = TypeOf(value);
  if (!bindings_.waiting.contains(value)) {
    const Strided view = View(value);
    Storage& storage = environment_.storages[view.storage];
    if (storage.address == address) return;
    if (view.IsDense() && storage.bytes == type.bytes() && storage.task == task_.id &&
        !storage.address) {
      storage.address = address;
      return;
    }
  }
  Store({{value, environment_.storages.AddAt(type, address)}});
}

Strided TaskWriter::View(int value) {
  if (bindings_.waiting.contains(value)) Store({{value, Allocate(TypeOf(value))}});
  const auto known = bindings_.views.find(value);
  if (known != bindings_.views.end()) return known->second;
  return bindings_.views[value] = environment_.locate(value, TypeOf(value));
}

FusedProgram::Term TaskWriter::Fuse(int value, FusedProgram& program, Terms& known) {
  if (const auto term = known.find(value); term != known.end()) return term->second;
  const Module& module = environment_.module;
  const TensorType type = TypeOf(value);
  if (const std::optional<double> number = UniformValue(module, value)) {
    return known[value] = program.Constant(type.dtype, *number);
  }
  // A value that is broadcast is stored, or the program would compute each element many times.
  if (!bindings_.waiting.contains(value) ||
      NumElements(type.shape) != NumElements(program.shape())) {
    return known[value] = program.Load(View(value));
  }
  const Node& node = module.producer(value);
  const proto::Function function = node.As<PointwiseFunction>()->function;
  if (function == proto::FN_INDEX)
    return known[value] = program.Index(IsPerMicrobatch(module, value));
  std::vector<FusedProgram::Term> operands;
  operands.reserve(node.operands.size());
  for (int operand : node.operands) operands.push_back(Fuse(operand, program, known));
  return known[value] = program.Apply(function, type.dtype, std::move(operands));
}

void TaskWriter::Append(DraftKernel kernel) {
  if (node_ != nullptr && !task_.is_bucket && !kernel.kernel.has_elementwise()) {
    kernel.kernel.set_name(node_->origin.name);
  }
  environment_.storages.Append(task_, std::move(kernel));
}

std::optional<proto::Tiles> TaskWriter::TilesOf(int value, int dim) const {
  const ValueInfo& info = environment_.module.value(value);
  for (const DimFactor& factor : info.layout.SplitFactors()) {
    if (factor.dim == dim && factor.inner == 1) return MeshTilesOf(info.layout, factor);
  }
  return std::nullopt;
}

Shape TaskWriter::Around(int value, const DimFactor& factor) const {
  const ValueInfo& info = environment_.module.value(value);
  return info.layout.TileAround(info.type.shape, factor, tile_.grid, tile_.position);
}

Strided TaskWriter::Result(int index, const Shape& shape) {
  if (target_) return WithShape(*target_, shape);
  const Strided view = Allocate(types_.results[index]);
  SetResult(index, view);
  return WithShape(view, shape);
}

Strided TaskWriter::Allocate(const TensorType& type) {
  return environment_.storages.Add(type, task_.id);
}

void TaskWriter::SetResult(int index, const Strided& view) {
  bindings_.views[node_->results[index]] = view;
}

void TaskWriter::Copy(const Strided& source, const Strided& target) {
  FusedProgram program(target.shape);
  program.Store(program.Load(source), target);
  Append(std::move(program).Finish());
}

void TaskWriter::Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
                      const std::vector<Strided>& outputs) {
  kernel.set_accumulate(accumulates_ && !kernel.has_elementwise());
  Append({std::move(kernel), inputs, outputs});
}

}  // namespace pipeshard
