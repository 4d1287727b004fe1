#include "pipeshard/compiler/passes/precision.h"

#include <algorithm>
#include <array>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/windowed.h"
#include "pipeshard/compiler/passes/fp8.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

// Whether each element of the result follows from one element of each operand.
bool KeepsElementsApart(const Node& node) {
  return node.op->IsView() || node.As<PointwiseFunction>() != nullptr ||
         node.As<Concatenation>() != nullptr;
}

// Whether rounding the operand would do far more harm than its relative error. An angle grows with
// the position, a mask's lowest float would become minus infinity, and a sort would meet ties.
bool IsSensitiveTo(const Node& node, size_t operand) {
  if (const auto* pointwise = node.As<PointwiseFunction>()) {
    return pointwise->function == proto::FN_SIN || pointwise->function == proto::FN_COS;
  }
  const bool is_attention = node.As<Attending>() != nullptr && node.origin.role == Role::kForward;
  return node.As<SoftmaxRows>() != nullptr || node.As<Sorting>() != nullptr ||
         (is_attention && operand >= Attending::kFirstExtra);
}

// Sums and statistics are small, and kernels may add to them in place.
bool IsStatistic(const Node& node, size_t result) {
  if (node.As<Product>() != nullptr) return false;
  // The forward pass's statistics, and the gradients of the bias and the sinks.
  if (node.As<Attending>() != nullptr) return result >= (node.results.size() == 2 ? 1 : 3);
  return node.op->CanAccumulate() || node.As<Reduction>() != nullptr ||
         node.As<RowStatistic>() != nullptr || (node.As<Normalization>() != nullptr && result == 1);
}

// Decides how each value of a step is stored.
class Choices {
 public:
  explicit Choices(const Module& step)
      : step_(step),
        from_weights_(DependsOnWeights(step)),
        is_sensitive_(step.value_count()),
        is_term_(step.value_count()),
        is_narrow_(step.value_count()),
        has_cast_(step.value_count()),
        has_other_use_(step.value_count()) {
    for (const OutputEntry& output : step.tables().outputs) is_term_[output.value] = true;
    for (NodeId id = step.last_node(); id.valid(); --id) NoteNeeds(step.node(id));
    for (const NodeId id : step.node_ids()) ChooseTypes(step.node(id));
    for (const OutputEntry& output : step.tables().outputs) has_other_use_[output.value] = true;
    for (NodeId id = step.last_node(); id.valid(); --id) NoteCasts(step.node(id));
  }

  bool IsNarrow(int value) const { return is_narrow_[value]; }
  // Whether a bfloat16 twin of the value exists, for products and convolutions to read.
  bool HasCast(int value) const { return has_cast_[value]; }
  // Whether the node is a view of a weight that is needed only as a view of its cast.
  bool MovesToCast(const Node& node) const {
    return node.op->IsView() && has_cast_[node.results[0]] && !has_other_use_[node.results[0]];
  }

  bool ReadsCast(const Node& node, int operand) const {
    const bool multiplies =
        node.As<Product>() != nullptr || node.As<Routing>() != nullptr || IsConvolution(node);
    if (!multiplies || !IsPerMicrobatch(step_, node.results[0])) return false;
    const Node& forward =
        !node.origin.forward_node.valid() ? node : step_.node(node.origin.forward_node);
    return from_weights_[operand] && !IsPerMicrobatch(step_, operand) &&
           !is_sensitive_[forward.results[0]];
  }

 private:
  bool IsActivation(int value) const {
    return from_weights_[value] && IsPerMicrobatch(step_, value) &&
           step_.value(value).type.dtype == DType::kFloat32;
  }

  // Whether the node helps to make the gradient of something that is the same for all microbatches.
  bool MakesWeightGradient(const Node& node) const {
    if (node.origin.role != Role::kBackward || !node.origin.forward_node.valid()) return false;
    const Node& forward = step_.node(node.origin.forward_node);
    const int operand = node.origin.operand;
    return !IsPerMicrobatch(step_, operand < 0 ? forward.results[0] : forward.operands[operand]);
  }

  // Passes the needs of a node and its results on to its operands.
  void NoteNeeds(const Node& node) {
    const int result = node.results[0];
    // What the loss sums is as exact as the loss.
    const bool sums_losses = node.As<Reduction>() != nullptr && node.origin.role == Role::kForward;
    const bool has_terms = node.As<Accumulation>() != nullptr ||
                           (is_term_[result] && (node.op->IsView() || sums_losses));
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (has_terms) is_term_[node.operands[i]] = true;
      if (IsSensitiveTo(node, i) || (is_sensitive_[result] && KeepsElementsApart(node))) {
        is_sensitive_[node.operands[i]] = true;
      }
    }
  }

  // A view has its operand's type, and what follows pointwise from float32 activations alone, such
  // as a deviation from a variance, stays float32.
  bool MayNarrow(const Node& node) const {
    if (node.op->IsView()) return is_narrow_[node.operands[0]];
    if (MakesWeightGradient(node)) return false;
    return !KeepsElementsApart(node) ||
           std::ranges::any_of(node.operands, [&](int value) { return IsNarrow(value); }) ||
           std::ranges::none_of(node.operands, [&](int value) { return IsActivation(value); });
  }

  void ChooseTypes(const Node& node) {
    for (size_t i = 0; i < node.results.size(); ++i) {
      const int result = node.results[i];
      is_narrow_[result] = IsActivation(result) && !is_sensitive_[result] && !is_term_[result] &&
                           !IsStatistic(node, i) && MayNarrow(node);
    }
  }

  // The cast goes before the views of a weight, so all that show the same memory share it.
  void NoteCasts(const Node& node) {
    for (int operand : node.operands) {
      const bool reads_cast = ReadsCast(node, operand);
      if (reads_cast || (node.op->IsView() && has_cast_[node.results[0]]))
        has_cast_[operand] = true;
      if (!reads_cast && !MovesToCast(node)) has_other_use_[operand] = true;
    }
  }

  const Module& step_;
  // All by value.
  const std::vector<bool> from_weights_;
  std::vector<bool> is_sensitive_;
  std::vector<bool> is_term_;
  std::vector<bool> is_narrow_;
  std::vector<bool> has_cast_;
  std::vector<bool> has_other_use_;
};

class Narrower {
 public:
  explicit Narrower(const Module& step)
      : step_(step), choices_(step), casts_(step.value_count(), -1) {}

  std::vector<Value> Replace(Rewriter& rewriter, const Node& node) {
    Module& target = rewriter.target();
    if (choices_.MovesToCast(node))
      return {target.Handle(AddCast(target, node, node.results[0], -1))};
    std::vector<int> operands = node.operands;
    for (int& operand : operands) {
      operand =
          choices_.ReadsCast(node, operand) ? casts_[operand] : Module::IdOf(rewriter.Map(operand));
    }
    std::vector<TensorType> types = step_.TypesOf(node).results;
    for (size_t i = 0; i < types.size(); ++i) {
      if (choices_.IsNarrow(node.results[i])) types[i].dtype = DType::kBFloat16;
    }
    const Node& copy = target.Append(node.op, std::move(operands), types);
    for (size_t i = 0; i < types.size(); ++i) {
      target.SetLayout(copy.results[i], step_.value(node.results[i]).layout);
      if (choices_.HasCast(node.results[i]))
        AddCast(target, node, node.results[i], copy.results[i]);
    }
    return target.Handles(copy.results);
  }

 private:
  // Makes the twin of one of a node's results: the same view of its operand's twin, or else a cast
  // of `copy`, which is that result in the target.
  int AddCast(Module& target, const Node& node, int result, int copy) {
    const TensorType type = {DType::kBFloat16, step_.value(result).type.shape};
    const Node& cast = node.op->IsView()
                           ? target.Append(node.op, {casts_[node.operands[0]]}, {type})
                           : target.Append(PointwiseOpOf(proto::FN_CAST), {copy}, {type});
    target.SetLayout(cast.results[0], step_.value(result).layout);
    return casts_[result] = cast.results[0];
  }

  const Module& step_;
  const Choices choices_;
  std::vector<int> casts_;  // By value of the step: its twin in the target.
};

}  // namespace

Module SetPrecision(const Module& step, Precision precision) {
  if (precision == Precision::kFloat32) return step;
  Narrower narrower(step);
  Module narrow = Rewriter::Run(
      step, [&](Rewriter& rewriter, const Node& node) { return narrower.Replace(rewriter, node); });
  if (precision == Precision::kBFloat16) return narrow;
  return QuantizeProducts(narrow);
}

const char* NameOf(Precision precision) {
  return std::array{"fp32", "bf16", "fp8"}[static_cast<int>(precision)];
}

}  // namespace pipeshard
