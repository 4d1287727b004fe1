#include "pipeshard/compiler/passes/split_batch.h"

#include <algorithm>
#include <functional>
#include <set>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/microbatch_builder.h"

namespace pipeshard {
namespace {

std::string RowsDepend(const Node& node, absl::string_view how) {
  return absl::StrCat("the rows of a batch depend on each other: ", node.op->ToString(), " at '",
                      node.origin.name, "' ", how);
}

// What a value follows from.
struct Ancestry {
  // The passes that must have run for all microbatches before it exists. A sum that involves no
  // weight is made before any.
  enum Wait { kNone, kForwardPasses, kBackwardPasses };

  void Add(const Ancestry& other) {
    if (std::pair(other.wait, other.has_joined_rows) > std::pair(wait, has_joined_rows))
      cause = other.cause;
    has_weights |= other.has_weights;
    has_data |= other.has_data;
    has_joined_rows |= other.has_joined_rows;
    wait = std::max(wait, other.wait);
  }

  bool has_weights = false;
  bool has_data = false;
  bool has_joined_rows = false;
  Wait wait = kNone;
  const Node* cause = nullptr;  // The op that mixes rows, or sums over them.
};

class BatchSplitter {
 public:
  BatchSplitter(const Module& step, int64_t batch) : step_(step), batch_(batch) {}

  absl::StatusOr<Module> Run() && {
    Module split = Rewriter::Run(step_, std::bind_front(&BatchSplitter::Replace, this));
    if (!refusal_.empty()) return InvalidArgument(refusal_);
    RETURN_IF_ERROR(split.status());
    split.tables().join = join_;
    return Prune(split);
  }

 private:
  std::vector<Value> Replace(Rewriter& rewriter, const Node& node) {
    if (!refusal_.empty()) return {};
    if (target_ == nullptr) {
      target_ = &rewriter.target();
      builder_.emplace(*target_, batch_, /*has_one_microbatch=*/false,
                       [this](Value whole) { return IsOfJoin(whole); });
    }
    std::vector<Value> results = Place({node, step_.TypesOf(node), rewriter.Operands(node)});
    AncestryOf(results.back());
    return results;
  }

  std::vector<Value> Place(NodeCall call) {
    if (IsData(step_, call.node)) return builder_->Append(call, Split{{.size = batch_}});
    if (call.PassesSumsOn()) return builder_->Append(call, Partial{});
    for (Value& operand : call.operands) {
      if (IsPartialInTime(operand)) operand = builder_->Whole(operand);
    }
    Ancestry all;
    for (Value operand : call.operands) all.Add(AncestryOf(operand));
    if (std::ranges::any_of(call.operands, IsSplitInTime)) {
      const std::optional<FactorRule::Part> part = call.BatchPart();
      if (part && !NeedsAllRows(call, all)) return builder_->AppendSplit(call, *part);
      mixer_ = part && all.cause != nullptr ? all.cause : &call.node;
      for (Value& operand : call.operands) all.Add(AncestryOf(operand = builder_->Whole(operand)));
      mixer_ = nullptr;
    }
    if (all.has_joined_rows && IsLayer(call)) refusal_ = Describe(*all.cause);
    return builder_->Append(call, Replicated{});
  }

  // A forward op that follows a join is part of it, and so is the gradient of such an op.
  bool NeedsAllRows(const NodeCall& call, const Ancestry& operands) {
    const Origin& origin = target_->origin();
    if (origin.role == Role::kForward) return operands.wait != Ancestry::kNone;
    const auto is_gradient_of_rows = [&](Value x) {
      return IsSplitInTime(x) && target_->producer(Module::IdOf(x)).origin.role == Role::kBackward;
    };
    return origin.role == Role::kOptimizer ||
           (FollowsJoin(origin) && std::ranges::none_of(call.operands, is_gradient_of_rows));
  }

  bool FollowsJoin(const Origin& origin) {
    if (!origin.forward_node.valid()) return false;
    const Value forward = target_->Handle(target_->node(origin.forward_node).results[0]);
    return AncestryOf(forward).wait != Ancestry::kNone;
  }

  bool IsOfJoin(Value whole) { return FollowsJoin(target_->producer(Module::IdOf(whole)).origin); }

  // It would run on all rows at once, and on no stage of its own.
  bool IsLayer(const NodeCall& call) {
    const auto is_weight = [&](Value x) {
      return AncestryOf(x).has_weights && !AncestryOf(x).has_data;
    };
    return call.node.origin.role == Role::kForward && call.node.op->HasProducts() &&
           std::ranges::any_of(call.operands, is_weight);
  }

  std::string Describe(const Node& cause) const {
    return RowsDepend(cause, sums_.contains(&cause) ? "sums over them, and each row needs the sum"
                                                    : "mixes them");
  }

  Ancestry AncestryOf(Value value) {
    while (std::ssize(ancestries_) <= Module::IdOf(value))
      ancestries_.push_back(Trace(static_cast<int>(ancestries_.size())));
    return ancestries_[Module::IdOf(value)];
  }

  Ancestry Trace(int value) {
    const Node& node = target_->producer(value);
    Ancestry own = {.has_weights = IsWeight(step_, node), .has_data = IsData(step_, node)};
    for (int operand : node.operands) own.Add(ancestries_[operand]);
    if (node.As<Accumulation>() != nullptr) own.Add(OfSum(node, own.has_weights));
    if (own.wait != Ancestry::kNone && IsPerMicrobatch(*target_, value)) {
      std::string& note = own.wait == Ancestry::kForwardPasses ? join_ : refusal_;
      if (note.empty()) note = Describe(*own.cause);
    }
    return own;
  }

  Ancestry OfSum(const Node& sum, bool has_weights) {
    Ancestry own = {.has_joined_rows = mixer_ != nullptr, .cause = mixer_};
    if (mixer_ == nullptr) sums_.insert(own.cause = &target_->producer(sum.operands[0]));
    const bool is_forward = std::ranges::all_of(sum.operands, [&](int term) {
      return target_->producer(term).origin.role == Role::kForward;
    });
    if (has_weights) own.wait = is_forward ? Ancestry::kForwardPasses : Ancestry::kBackwardPasses;
    return own;
  }

  const Module& step_;
  int64_t batch_;
  Module* target_ = nullptr;
  std::optional<MicrobatchBuilder> builder_;
  std::vector<Ancestry> ancestries_;  // By value of the target.
  std::set<const Node*> sums_;
  const Node* mixer_ = nullptr;  // While its operands are joined.
  std::string join_;
  std::string refusal_;
};

}  // namespace

absl::StatusOr<Module> SplitBatch(const Module& step, int64_t batch) {
  if (batch == 1) return InvalidArgument("the batch has one row");
  return BatchSplitter(step, batch).Run();
}

bool SumsOverRows(const Module& split) {
  for (int value = 0; value < split.value_count(); ++value) {
    if (std::holds_alternative<Partial>(split.value(value).layout.axis(0))) return true;
  }
  return false;
}

Module KeepBatchWhole(const Module& step, int64_t batch) {
  std::optional<MicrobatchBuilder> builder;
  return Prune(Rewriter::Run(step, [&](Rewriter& rewriter, const Node& node) {
    if (!builder) {
      builder.emplace(rewriter.target(), batch, /*has_one_microbatch=*/true,
                      [](Value /*whole*/) { return false; });
    }
    NodeCall call = {node, step.TypesOf(node), rewriter.Operands(node)};
    if (IsData(step, node))
      return builder->Append(call, batch > 1 ? AxisLayout(Split{{.size = batch}}) : Partial{});
    for (Value& operand : call.operands) {
      if (node.origin.role == Role::kOptimizer) operand = builder->Whole(operand);
    }
    // The rows of an output may lie anywhere in it.
    const bool is_output =
        std::ranges::count(step.tables().outputs, node.results[0], &OutputEntry::value) > 0;
    if (const auto part = call.BatchPart(); part && !is_output)
      return builder->AppendSplit(call, *part);
    const bool has_rows =
        std::ranges::any_of(call.operands, [](Value x) { return TimeLayoutOf(x) != AxisLayout(); });
    return builder->Append(call, has_rows ? AxisLayout(Partial{}) : Replicated{});
  }));
}

}  // namespace pipeshard
