// State is updated in place. That is safe because an old value is read only by the ops that make
// its own new value: every other op reads the new one. The means of gradients are stored in a round
// before the update, so there the state itself has the new value.
#include "pipeshard/compiler/passes/optimizer.h"

#include <array>
#include <cmath>
#include <utility>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/orthogonalize.h"
#include "pipeshard/plan/query/optimizer_numbers.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr double kClipEpsilon = 1e-6;
constexpr int kMostMuonSteps = 99;  // As in PyTorch.

// Ties new nodes to a weight, so that they go to the stages that hold it.
void Follow(Value weight) {
  Module& module = Module::Of(weight);
  module.set_origin({EntryOf(weight).description.name(), Role::kOptimizer,
                     module.value(Module::IdOf(weight)).node});
}

void FollowNoWeight(Module& module) { module.set_origin({"optimizer", Role::kOptimizer}); }

Value FloatSetting(Module& module, const std::string& name, double default_value) {
  const Value setting = AddSetting(module, name, DType::kFloat32);
  if (setting.valid()) module.tables().inputs.back().description.set_default_setting(default_value);
  return setting;
}

Value ZeroState(Module& module, const std::string& name, proto::State::Kind kind,
                const Shape& shape) {
  const Value state = AddState(module, name, kind, {DType::kFloat32, shape});
  if (state.valid()) EntryOf(state).initial = Module::IdOf(Zeros(module, state.type()));
  return state;
}

Value GlobalNorm(Module& module, const std::vector<WeightGradient>& gradients) {
  std::vector<Value> squares;
  for (const WeightGradient& each : gradients) {
    Follow(each.weight);
    squares.push_back(SumOfSquares(each.gradient));
  }
  FollowNoWeight(module);
  return Sqrt(Accumulate(squares, {}));
}

// State that has the means over the batches of a step so far, and their count of labels.
struct RunningMeans {
  std::vector<WeightGradient> gradients;
  Value count;
};

// With `adds`, the gradients' are sums. Before a step's first batch, the state holds whatever
// another program left there.
RunningMeans AddRunningMeans(Module& module, const std::vector<WeightGradient>& gradients,
                             Value label_count, bool adds) {
  FollowNoWeight(module);
  const Value follows = IsPositive(FloatSetting(module, kFollowsBatchSetting, 0));
  const Value own =
      label_count.valid() ? label_count : FloatSetting(module, kBatchWeightSetting, 1);
  const Value earlier = ZeroState(module, kCountSoFar, proto::State::GRADIENT_SUM, {});
  const Value count = Select(follows, earlier + own, own);
  EntryOf(earlier).updated = Module::IdOf(count);
  const Value share = own / Maximum(count, ScalarLike(count, 1));
  RunningMeans means = {gradients, earlier};
  for (WeightGradient& each : means.gradients) {
    Follow(each.weight);
    const Value mean = ZeroState(module, EntryOf(each.weight).description.name() + kGradientSoFar,
                                 proto::State::GRADIENT_SUM, each.weight.shape());
    const Value own_mean = std::exchange(each.gradient, mean);
    const Value joined = adds ? mean + own_mean : mean - mean * share + own_mean * share;
    const Value next = Select(follows, joined, own_mean);
    EntryOf(mean).updated = Module::IdOf(next);
  }
  return means;
}

class Updater {
 public:
  Updater(Module& module, double clip_norm, const UpdateValues& values)
      : module_(module), applied_(values.applied), one_(Scalar(module, DType::kFloat32, 1)) {
    const Value limit = FloatSetting(module, kClipNormSetting, clip_norm);
    clip_ = Select(IsPositive(limit), Minimum(one_, limit / (values.norm + kClipEpsilon)), one_);
  }

  template <typename Kind>
  void UpdateGroup(int group, const Kind& optimizer, int64_t extra_steps,
                   std::vector<WeightGradient> gradients) {
    FollowNoWeight(module_);
    group_ = group;
    extra_steps_ = extra_steps;
    rate_ = Number(kLearningRateSetting, optimizer.lr);
    decay_ = Number(kWeightDecaySetting, optimizer.weight_decay);
    std::erase_if(gradients, [&](const WeightGradient& each) { return each.group != group; });
    if (!gradients.empty()) Apply(optimizer, gradients);
  }

 private:
  struct Moments {
    Value gap1;  // 1 - beta1.
    Value gap2;
    Value beta2;
    Value epsilon;
    // These undo the bias of the mean, and of the root of the mean square.
    Value mean_scale;
    Value root_scale;
  };

  Value Number(const char* name, double default_value) {
    return FloatSetting(module_, ForGroup(name, group_), default_value);
  }

  void Apply(const Sgd& sgd, const std::vector<WeightGradient>& gradients) {
    const Value momentum = sgd.momentum != 0 ? Number(kMomentumSetting, sgd.momentum) : Value();
    // The first gradient is not dampened.
    const Value share = momentum.valid() && sgd.dampening != 0
                            ? Select(Less(one_, Steps()), one_ + -sgd.dampening, one_)
                            : one_;
    for (const auto& [weight, gradient, decays, group, is_hidden] : gradients) {
      Follow(weight);
      Value change = Clipped(gradient, sgd.maximize);
      if (decays) change = change + decay_ * weight;
      if (momentum.valid()) {
        Value velocity = StateOf(weight, "@momentum");
        velocity = Assign(velocity, velocity * momentum + change * share);
        change = sgd.nesterov ? change + velocity * momentum : velocity;
      }
      Assign(weight, weight - rate_ * change);
    }
  }

  void Apply(const AdamW& adam, const std::vector<WeightGradient>& gradients) {
    const Moments moments = MomentsOf(adam);
    const Value step_size = rate_ * moments.mean_scale;
    const Value kept = one_ - rate_ * decay_;
    for (const auto& [weight, gradient, decays, group, is_hidden] : gradients) {
      Follow(weight);
      Value slope = Clipped(gradient, adam.maximize);
      if (decays && !adam.decoupled) slope = slope + decay_ * weight;
      const Value start = decays && adam.decoupled ? weight * kept : weight;
      Assign(weight, start - step_size * Direction(moments, weight, slope, adam.amsgrad));
    }
  }

  void Apply(const Lamb& lamb, const std::vector<WeightGradient>& gradients) {
    const Moments moments = MomentsOf(lamb);
    for (const auto& [weight, gradient, decays, group, is_hidden] : gradients) {
      Follow(weight);
      const Value adam =
          Direction(moments, weight, gradient * clip_, /*amsgrad=*/false) * moments.mean_scale;
      const Value change = decays ? adam + decay_ * weight : adam;
      Assign(weight, weight - (decays ? rate_ * TrustRatio(weight, change) : rate_) * change);
    }
  }

  void Apply(const Muon& muon, const std::vector<WeightGradient>& gradients) {
    const Value momentum = Number(kMomentumSetting, muon.momentum);
    const Value gap = one_ - momentum;
    const Value kept = one_ - rate_ * decay_;
    std::vector<WeightGradient> others;
    for (const WeightGradient& each : gradients) {
      if (muon.others && !each.is_hidden_matrix) {
        others.push_back(each);
        continue;
      }
      Follow(each.weight);
      if (each.weight.rank() != 2) {
        module_.Fail("Muon takes matrices, and '", module_.origin().name, "' is none");
        return;
      }
      const Value slope = each.gradient * clip_;
      Value mean = StateOf(each.weight, "@momentum");
      mean = Assign(mean, mean + (slope - mean) * gap);
      const Value change =
          Orthogonalize(muon.nesterov ? mean - (mean - slope) * gap : mean,
                        {mean.dim(0), muon.coefficients, muon.steps, muon.epsilon});
      const Value size = rate_ * ScaleOf(muon, each.weight.shape());
      Assign(each.weight, (each.decays ? each.weight * kept : each.weight) - size * change);
    }
    FollowNoWeight(module_);
    if (!others.empty()) Apply(*muon.others, others);
  }

  static double ScaleOf(const Muon& muon, const Shape& shape) {
    const auto rows = static_cast<double>(shape[0]);
    const auto columns = static_cast<double>(std::max<int64_t>(shape[1], 1));
    return muon.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                              : std::sqrt(std::max(rows / columns, 1.0));
  }

  Value Clipped(Value gradient, bool maximize) const {
    return maximize ? -(gradient * clip_) : gradient * clip_;
  }

  // Those of the group that were not skipped, with this one.
  Value Steps() {
    if (!steps_.valid()) {
      const Value old_steps = ZeroState(module_, "@steps", proto::State::OPTIMIZER, {});
      steps_ = Maximum(Assign(old_steps, old_steps + 1), one_);
    }
    return steps_ + static_cast<double>(extra_steps_);
  }

  template <typename Adaptive>
  Moments MomentsOf(const Adaptive& optimizer) {
    const Value steps = Steps();
    // 1 - beta^steps, without the cancellation that float32 would suffer.
    const auto correction = [&](Value gap) {
      return Select(Less(gap, one_), -Expm1(steps * Log1p(-gap)), one_);
    };
    const Value gap1 = Number(kBeta1GapSetting, 1 - optimizer.beta1);
    const Value gap2 = Number(kBeta2GapSetting, 1 - optimizer.beta2);
    return {gap1,
            gap2,
            one_ - gap2,
            Number(kEpsilonSetting, optimizer.epsilon),
            one_ / correction(gap1),
            one_ / Sqrt(correction(gap2))};
  }

  // Updates the weight's moments. The result still lacks `mean_scale`.
  Value Direction(const Moments& moments, Value weight, Value clipped, bool amsgrad) {
    Value mean = StateOf(weight, "@mean");
    mean = Assign(mean, mean + (clipped - mean) * moments.gap1);
    Value square = StateOf(weight, "@square");
    square = Assign(square, square * moments.beta2 + clipped * clipped * moments.gap2);
    if (amsgrad) {
      const Value largest = StateOf(weight, "@largest_square");
      square = Assign(largest, Maximum(largest, square));
    }
    return mean / (Sqrt(square) * moments.root_scale + moments.epsilon);
  }

  // Only a copy of the change is stored, for as long as its norm takes. The update computes it
  // again.
  Value TrustRatio(Value weight, Value change) const {
    const Value above = SumOfSquares(weight);
    const Value below = SumOfSquares(CopyOf(change));
    const Value applies = IsPositive(Minimum(Minimum(above, below), decay_));
    return Select(applies, Sqrt(above) / Sqrt(below), one_);
  }

  Value StateOf(Value weight, const char* suffix) {
    return ZeroState(module_, EntryOf(weight).description.name() + suffix, proto::State::OPTIMIZER,
                     weight.shape());
  }

  Value Assign(Value state, Value next) {
    const Value updated = Select(applied_, next, state);
    if (updated.valid()) EntryOf(state).updated = Module::IdOf(updated);
    return updated;
  }

  Module& module_;
  Value applied_;
  Value one_;
  Value clip_;
  Value steps_;
  // These four are of the group that is being updated.
  int group_ = 0;
  int64_t extra_steps_ = 0;
  Value rate_;
  Value decay_;
};

}  // namespace

UpdateValues AddUpdate(const Training& training, const std::vector<WeightGradient>& gradients,
                       Value label_count, bool accumulates) {
  Module& module = Module::Of(gradients.front().weight);
  const RunningMeans means =
      accumulates ? AddRunningMeans(module, gradients, label_count, training.adds_batches)
                  : RunningMeans{gradients, label_count};
  const Value norm = GlobalNorm(module, means.gradients);
  Value applied = Less(norm, ScalarLike(norm, INFINITY));
  if (label_count.valid())
    applied = Select(IsPositive(means.count), applied, ScalarLike(applied, 0));
  const UpdateValues values = {norm, applied};
  Updater updater(module, training.clip_norm, values);
  int group = 0;
  for (const Optimizer& optimizer : OptimizersOf(training)) {
    const int64_t extra_steps = group == 0 ? 0 : training.groups[group - 1].extra_steps;
    std::visit(
        [&](const auto& kind) { updater.UpdateGroup(group++, kind, extra_steps, means.gradients); },
        optimizer);
  }
  FollowNoWeight(module);
  return values;
}

std::vector<Optimizer> OptimizersOf(const Training& training) {
  std::vector<Optimizer> optimizers = {training.optimizer};
  for (const ParameterGroup& group : training.groups) optimizers.push_back(group.optimizer);
  return optimizers;
}

absl::Status CheckOptimizer(const Optimizer& optimizer) {
  return std::visit(
      []<typename Kind>(const Kind& settings) -> absl::Status {
        if constexpr (std::is_same_v<Kind, Sgd>) {
          return CheckDecayRate("momentum", settings.momentum);
        } else if constexpr (std::is_same_v<Kind, Muon>) {
          if (settings.steps < 0 || settings.steps > kMostMuonSteps)
            return InvalidArgument("Muon takes 0 to ", kMostMuonSteps, " steps, not ",
                                   settings.steps);
          RETURN_IF_ERROR(CheckDecayRate("momentum", settings.momentum));
          return settings.others ? CheckOptimizer(*settings.others) : absl::OkStatus();
        } else {
          RETURN_IF_ERROR(CheckDecayRate("beta1", settings.beta1));
          RETURN_IF_ERROR(CheckDecayRate("beta2", settings.beta2));
          return CheckEpsilon(settings.epsilon);
        }
      },
      optimizer);
}

const char* NameOf(const Optimizer& optimizer) {
  return std::array{"sgd", "adamw", "lamb", "muon"}[optimizer.index()];
}

}  // namespace pipeshard
