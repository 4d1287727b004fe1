#include "pipeshard/compiler/passes/training.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/attention.h"
#include "pipeshard/compiler/passes/autodiff.h"
#include "pipeshard/compiler/passes/expert_load.h"
#include "pipeshard/compiler/passes/liveness/dead_rows.h"
#include "pipeshard/compiler/passes/loss.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/scaled_products.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

absl::Status CheckSettings(const Module& module) {
  for (const InputEntry& input : module.tables().inputs) {
    const auto value = static_cast<float>(input.description.default_setting());
    if (!std::isfinite(value) || value < 0) {
      return InvalidArgument(input.description.name().substr(1), " is ", value,
                             "; it must be finite and not negative");
    }
  }
  return absl::OkStatus();
}

// The names of the weights that train and contain a match. `purpose` is for messages.
absl::StatusOr<std::set<std::string>> MatchWeights(const Module& module, const std::string& pattern,
                                                   const char* purpose) {
  std::set<std::string> matches;
  if (pattern.empty()) return matches;
  const RE2 expression(pattern, RE2::Quiet);
  if (!expression.ok())
    return InvalidArgument("the pattern ", purpose,
                           " is not a regular expression: ", expression.error());
  std::string unmatched;
  for (const StateEntry& state : module.tables().state) {
    if (state.description.kind() != proto::State::TRAINED_WEIGHT) continue;
    if (RE2::PartialMatch(state.description.name(), expression)) {
      matches.insert(state.description.name());
    } else if (unmatched.empty()) {
      unmatched = state.description.name();
    }
  }
  if (!matches.empty()) return matches;
  return InvalidArgument("the pattern ", purpose, ", '", pattern,
                         "', matches no weight; they have names such as '", unmatched, "'");
}

using GroupsByName = std::map<std::string, int>;

absl::StatusOr<GroupsByName> MatchGroups(const Module& module,
                                         const std::vector<ParameterGroup>& groups) {
  std::set<std::string> known;
  for (const StateEntry& state : module.tables().state) known.insert(state.description.name());
  GroupsByName matches;
  for (int group = 1; group <= std::ssize(groups); ++group) {
    const std::string& pattern = groups[group - 1].pattern;
    const std::vector<std::string>& given = groups[group - 1].names;
    if (pattern.empty() && given.empty())
      return InvalidArgument("group ", group, " has no pattern");
    const std::string purpose = absl::StrCat("of group ", group);
    ASSIGN_OR_RETURN(auto names, MatchWeights(module, pattern, purpose.c_str()));
    for (const std::string& name : given) {
      if (!known.contains(name)) return InvalidArgument("the model has no weight '", name, "'");
      names.insert(name);
    }
    for (const std::string& name : names) {
      if (matches.emplace(name, group).second) continue;
      return InvalidArgument("weight '", name, "' is in groups ", matches[name], " and ", group);
    }
  }
  return matches;
}

absl::Status Freeze(Module& module, const Training& training) {
  ASSIGN_OR_RETURN(const auto frozen, MatchWeights(module, training.freeze, "to freeze"));
  ASSIGN_OR_RETURN(const auto chosen, MatchWeights(module, training.train_only, "to train"));
  for (StateEntry& entry : module.tables().state) {
    proto::State& state = entry.description;
    const bool is_left_out = !chosen.empty() && !chosen.contains(state.name());
    if (state.kind() == proto::State::TRAINED_WEIGHT &&
        (is_left_out || frozen.contains(state.name()))) {
      state.set_kind(proto::State::FIXED_WEIGHT);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<OutputEntry>> AddMetrics(Module& module) {
  std::vector<OutputEntry> metrics;
  for (const auto& [name, value] : absl::MakeConstSpan(module.tables().outputs).subspan(1)) {
    const Value metric = module.Handle(value);
    if (NumElements(metric.shape()) != 1) {
      return InvalidArgument("the metric '", name, "' is ", metric.type().ToString(),
                             ", and must be a single number");
    }
    module.set_origin({.name = name});
    const Value number = Reshape(Cast(metric, DType::kFloat32), {});
    module.set_origin({name, Role::kOptimizer});  // It is read once, after the passes.
    metrics.push_back({absl::StrCat(kMetricFetchPrefix, name), Module::IdOf(CopyOf(number))});
  }
  return metrics;
}

// The loss, its count of labels if it has one, and then what the step reports.
absl::StatusOr<std::vector<OutputEntry>> ForwardResults(Module& module, const Training& training,
                                                        const LossValues& loss) {
  std::vector<OutputEntry> results = {{kLossFetch, Module::IdOf(loss.mean)}};
  if (loss.count.valid()) results.push_back({kLabelCountFetch, Module::IdOf(loss.count)});
  if (training.reports_metrics) {
    ASSIGN_OR_RETURN(const auto metrics, AddMetrics(module));
    std::ranges::copy(metrics, std::back_inserter(results));
  }
  if (training.reports_expert_load) {
    ASSIGN_OR_RETURN(const auto load, CountExpertLoad(module));
    std::ranges::copy(load, std::back_inserter(results));
  }
  return results;
}

// Only a training step takes the model's own updates of its state. An element that is not finite
// would outlast the bad batch that caused it, so there the old one stays.
void GuardBufferUpdates(Module& module) {
  for (size_t i = 0; i < module.tables().state.size(); ++i) {
    StateEntry& entry = module.tables().state[i];
    if (entry.updated < 0) continue;
    module.set_origin({entry.description.name(), Role::kOptimizer});
    const Value next = module.Handle(entry.updated);
    Value takes = IsPositive(AddSetting(module, kTrainingSetting, DType::kFloat32));
    if (next.dtype() == DType::kFloat32)
      takes = Select(takes, Less(Abs(next), ScalarLike(next, INFINITY)), ScalarLike(takes, 0));
    entry.updated = Module::IdOf(CopyOf(Select(takes, next, module.Handle(entry.value))));
    entry.description.set_is_updated(true);
  }
}

// Whether each row adds its own share to the loss, whatever the others hold.
bool AddsUpRows(const Module& module, const LossValues& loss, int64_t batch) {
  if (!loss.summands) return false;
  Module forward = module;
  forward.tables().outputs.clear();
  for (StateEntry& state : forward.tables().state) state.updated = -1;
  for (Value summand : *loss.summands)
    forward.tables().outputs.push_back({"", Module::IdOf(summand)});
  const absl::StatusOr<Module> split = SplitBatch(Prune(WithoutDetaching(forward)), batch);
  return split.ok() && !SumsOverRows(*split);
}

// The value whose memory `value` shows. With `whole`, only through views that show all of it.
Value Viewed(Value value, bool whole) {
  while (Module::Of(value).producer(Module::IdOf(value)).op->IsView() &&
         !(whole && Match<Slicing>(value) != nullptr)) {
    value = OperandOf(value);
  }
  return value;
}

// The matrices that products read, but for tables of embeddings and the last product's.
std::set<int> HiddenMatrices(Module& module) {
  std::vector<int> factors;
  std::set<int> others;
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.As<Product>() == nullptr && node.As<Gathering>() == nullptr) continue;
    for (Value operand : module.Handles(node.operands)) {
      const Value weight = Viewed(operand, /*whole=*/false);
      if (Match<StateSource>(weight) == nullptr || weight.rank() != 2) continue;
      if (node.As<Gathering>() != nullptr) others.insert(Module::IdOf(weight));
      if (node.As<Product>() != nullptr) factors.push_back(Module::IdOf(weight));
    }
  }
  if (!factors.empty()) others.insert(factors.back());
  std::erase_if(factors, [&](int weight) { return others.contains(weight); });
  return {factors.begin(), factors.end()};
}

// As in PyTorch, a weight without a gradient is left alone, and does not even decay.
std::vector<WeightGradient> AddGradients(Value loss, const std::set<std::string>& undecayed,
                                         const GroupsByName& groups) {
  Module& module = Module::Of(loss);
  std::vector<Value> weights;
  for (const StateEntry& state : module.tables().state) {
    if (state.description.kind() == proto::State::TRAINED_WEIGHT) {
      weights.push_back(module.Handle(state.value));
    }
  }
  const std::set<int> hidden = HiddenMatrices(module);
  const std::vector<Value> gradients = Differentiate(loss, weights);
  std::vector<WeightGradient> pairs;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!gradients[i].valid()) {
      EntryOf(weights[i]).description.set_kind(proto::State::FIXED_WEIGHT);
      continue;
    }
    // A gradient that is a weight's own memory would change under the update, and the norm of a
    // constant would be folded away.
    const Value memory = Viewed(gradients[i], /*whole=*/false);
    const bool needs_copy =
        Match<StateSource>(memory) != nullptr || Match<ConstantSource>(memory) != nullptr;
    const std::string& name = EntryOf(weights[i]).description.name();
    pairs.push_back({weights[i], needs_copy ? CopyOf(gradients[i]) : gradients[i],
                     !undecayed.contains(name), groups.contains(name) ? groups.at(name) : 0,
                     hidden.contains(Module::IdOf(weights[i]))});
  }
  return pairs;
}

}  // namespace

void NoteIndexRanges(Module& module) {
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    const auto* gathering = node.As<Gathering>();
    if (gathering == nullptr) continue;
    const auto* input = Match<InputSource>(Viewed(module.Handle(node.operands[1]), /*whole=*/true));
    if (input == nullptr) continue;
    proto::Input& description = module.tables().inputs[input->index].description;
    if (description.is_setting()) continue;
    int64_t limit = module.value(node.operands[0]).type.shape[1];
    int64_t lowest = gathering->wrap_negative ? -limit : 0;
    if (description.has_range()) {
      limit = std::min(limit, description.range().limit());
      lowest = std::max(lowest, description.range().lowest());
    }
    description.mutable_range()->set_limit(limit);
    description.mutable_range()->set_lowest(lowest);
  }
}

absl::StatusOr<int64_t> BatchOf(const Module& module) {
  const proto::Input* first = nullptr;
  for (const InputEntry& entry : module.tables().inputs) {
    const proto::Input& input = entry.description;
    if (input.is_setting()) continue;
    if (first == nullptr) first = &input;
    if (input.shape().empty() || input.shape(0) < 1 || input.shape(0) != first->shape(0)) {
      return InvalidArgument("input '", input.name(), "' is ", TypeOf(input).ToString(),
                             "; every input must begin with the rows of the batch");
    }
  }
  if (first == nullptr) return InvalidArgument("the model has no input");
  return first->shape(0);
}

absl::StatusOr<Module> BuildTrainingStep(const Training& training, bool fuses_attention,
                                         bool accumulates, bool skips_dead_rows) {
  const Module& model = ModuleOf(training.model);
  RETURN_IF_ERROR(model.status());
  RETURN_IF_ERROR(model.tables().trainable);
  if (model.tables().outputs.empty()) return InvalidArgument("the model has no output");
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(model));

  Module module = PrepareAttention(Prune(model), {fuses_attention, training.deterministic});
  // A checkpoint in fp8 has the scales of each product's operands as the model gives them.
  if (training.precision != Precision::kFloat8) module = ScaleThinFactors(std::move(module));
  for (const Optimizer& optimizer : OptimizersOf(training)) {
    RETURN_IF_ERROR(CheckOptimizer(optimizer));
  }
  ASSIGN_OR_RETURN(const GroupsByName groups, MatchGroups(module, training.groups));
  ASSIGN_OR_RETURN(const auto undecayed, MatchWeights(module, training.no_decay, "without decay"));
  RETURN_IF_ERROR(Freeze(module, training));
  NoteIndexRanges(module);
  ASSIGN_OR_RETURN(const LossValues loss,
                   AddLoss(module.Handle(module.tables().outputs[0].value), training.loss, batch));
  const bool counts_labels = loss.count.valid();
  module.tables().needs_whole_batches = !AddsUpRows(module, loss, batch);
  ASSIGN_OR_RETURN(module.tables().outputs, ForwardResults(module, training, loss));
  // In fp8, a tensor's scale follows from all of its rows.
  if (skips_dead_rows && training.precision != Precision::kFloat8)
    module = SkipDeadRows(std::move(module), batch);
  const std::vector<OutputEntry> results = module.tables().outputs;
  const Value mean = module.Handle(results[0].value);
  const Value count = counts_labels ? module.Handle(results[1].value) : Value();
  const std::vector<WeightGradient> gradients = AddGradients(mean, undecayed, groups);
  RETURN_IF_ERROR(module.status());
  if (gradients.empty()) {
    return InvalidArgument("nothing would train: every weight is frozen or has no gradient");
  }
  GuardBufferUpdates(module);
  const UpdateValues update = AddUpdate(training, gradients, count, accumulates);
  RETURN_IF_ERROR(module.status());
  RETURN_IF_ERROR(CheckSettings(module));
  module.tables().outputs = {{kLossFetch, Module::IdOf(CopyOf(mean))},
                             {kGradNormFetch, Module::IdOf(update.norm)},
                             {kUpdatedFetch, Module::IdOf(Cast(update.applied, DType::kFloat32))}};
  if (counts_labels)
    module.tables().outputs.push_back({kLabelCountFetch, Module::IdOf(CopyOf(count))});
  std::copy(results.begin() + (counts_labels ? 2 : 1), results.end(),
            std::back_inserter(module.tables().outputs));
  return Prune(WithoutDetaching(module));
}

}  // namespace pipeshard
