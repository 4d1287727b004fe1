// State is updated in place. That is safe because an old value is read only by the ops that make
// its own new value: every other op reads the new one.
#include "pipeshard/compiler/passes/optimizer.h"

#include <array>
#include <cmath>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr double kClipEpsilon = 1e-6;

// Ties new nodes to a weight, so that they go to the stages that hold it.
void Follow(Value weight) {
  Module& module = Module::Of(weight);
  module.set_origin({EntryOf(weight).description.name(), Role::kOptimizer,
                     module.value(Module::IdOf(weight)).node});
}

void FollowNoWeight(Module& module) { module.set_origin({"optimizer", Role::kOptimizer}); }

Value FloatSetting(Module& module, const char* name, double default_value) {
  const Value setting = AddSetting(module, name, DType::kFloat32);
  if (setting.valid()) module.tables().inputs.back().description.set_default_setting(default_value);
  return setting;
}

Value GlobalNorm(Module& module, const std::vector<WeightGradient>& gradients) {
  std::vector<Value> squares;
  for (const auto& [weight, gradient, decays] : gradients) {
    Follow(weight);
    squares.push_back(SumOfSquares(gradient));
  }
  FollowNoWeight(module);
  return Sqrt(Accumulate(squares, {}));
}

class Updater {
 public:
  Updater(Module& module, const Training& training, const UpdateValues& values)
      : module_(module), applied_(values.applied), one_(Scalar(module, DType::kFloat32, 1)) {
    std::visit(
        [&](const auto& optimizer) {
          rate_ = FloatSetting(module, kLearningRateSetting, optimizer.lr);
          decay_ = FloatSetting(module, kWeightDecaySetting, optimizer.weight_decay);
        },
        training.optimizer);
    const Value limit = FloatSetting(module, kClipNormSetting, training.clip_norm);
    clip_ = Select(Less(ScalarLike(one_, 0), limit),
                   Minimum(one_, limit / (values.norm + kClipEpsilon)), one_);
  }

  void Apply(const Sgd& sgd, const std::vector<WeightGradient>& gradients) {
    for (const auto& [weight, gradient, decays] : gradients) {
      Follow(weight);
      Value change = decays ? gradient * clip_ + decay_ * weight : gradient * clip_;
      if (sgd.momentum != 0) {
        const Value velocity = StateOf(weight, "@momentum");
        change = Assign(velocity, velocity * sgd.momentum + change);
      }
      Assign(weight, weight - rate_ * change);
    }
  }

  void Apply(const AdamW& adam, const std::vector<WeightGradient>& gradients) {
    const Moments moments = CountSteps(adam.beta1, adam.beta2, adam.epsilon);
    const Value step_size = rate_ * moments.mean_scale;
    const Value kept = one_ - rate_ * decay_;
    for (const auto& [weight, gradient, decays] : gradients) {
      Follow(weight);
      Assign(weight,
             (decays ? weight * kept : weight) - step_size * Direction(moments, weight, gradient));
    }
  }

  void Apply(const Lamb& lamb, const std::vector<WeightGradient>& gradients) {
    const Moments moments = CountSteps(lamb.beta1, lamb.beta2, lamb.epsilon);
    for (const auto& [weight, gradient, decays] : gradients) {
      Follow(weight);
      const Value adam = Direction(moments, weight, gradient) * moments.mean_scale;
      const Value change = decays ? adam + decay_ * weight : adam;
      Assign(weight, weight - (decays ? rate_ * TrustRatio(weight, change) : rate_) * change);
    }
  }

 private:
  struct Moments {
    double beta1 = 0;
    double beta2 = 0;
    double epsilon = 0;
    // These undo the bias of the mean, and of the root of the mean square.
    Value mean_scale;
    Value root_scale;
  };

  Moments CountSteps(double beta1, double beta2, double epsilon) {
    const Value old_steps = NewState("@steps", {});
    const Value steps = Maximum(Assign(old_steps, old_steps + 1), one_);
    // 1 - beta^steps, without the cancellation that float32 would suffer.
    const auto correction = [&](double beta) {
      return beta == 0 ? one_
                       : -Pointwise(proto::FN_EXPM1, {steps * std::log(beta)}, DType::kFloat32);
    };
    return {beta1, beta2, epsilon, one_ / correction(beta1), one_ / Sqrt(correction(beta2))};
  }

  // Updates the weight's moments. The result still lacks `mean_scale`.
  Value Direction(const Moments& moments, Value weight, Value gradient) {
    const Value clipped = gradient * clip_;
    Value mean = StateOf(weight, "@mean");
    mean = Assign(mean, mean + (clipped - mean) * (1 - moments.beta1));
    Value square = StateOf(weight, "@square");
    square = Assign(square, square * moments.beta2 + clipped * clipped * (1 - moments.beta2));
    return mean / (Sqrt(square) * moments.root_scale + moments.epsilon);
  }

  // Only a copy of the change is stored, for as long as its norm takes. The update computes it
  // again.
  Value TrustRatio(Value weight, Value change) const {
    const Value above = SumOfSquares(weight);
    const Value below = SumOfSquares(CopyOf(change));
    const Value applies = Less(ScalarLike(one_, 0), Minimum(Minimum(above, below), decay_));
    return Select(applies, Sqrt(above) / Sqrt(below), one_);
  }

  Value StateOf(Value weight, const char* suffix) {
    return NewState(EntryOf(weight).description.name() + suffix, weight.shape());
  }

  Value NewState(const std::string& name, const Shape& shape) {
    const Value state = AddState(module_, name, proto::State::OPTIMIZER, {DType::kFloat32, shape});
    if (state.valid()) EntryOf(state).initial = Module::IdOf(Zeros(module_, state.type()));
    return state;
  }

  Value Assign(Value state, Value next) {
    const Value updated = Select(applied_, next, state);
    if (updated.valid()) EntryOf(state).updated = Module::IdOf(updated);
    return updated;
  }

  Module& module_;
  Value applied_;
  Value one_;
  Value rate_;
  Value decay_;
  Value clip_;
};

}  // namespace

UpdateValues AddUpdate(const Training& training, const std::vector<WeightGradient>& gradients,
                       Value label_count) {
  Module& module = Module::Of(gradients.front().weight);
  const Value norm = GlobalNorm(module, gradients);
  Value applied = Less(norm, ScalarLike(norm, INFINITY));
  if (label_count.valid()) {
    applied = Select(Less(ScalarLike(norm, 0), label_count), applied, ScalarLike(applied, 0));
  }
  const UpdateValues values = {norm, applied};
  Updater updater(module, training, values);
  std::visit([&](const auto& optimizer) { updater.Apply(optimizer, gradients); },
             training.optimizer);
  FollowNoWeight(module);
  return values;
}

absl::Status CheckOptimizer(const Optimizer& optimizer) {
  const auto check_fraction = [](const char* name, double value) {
    return value >= 0 && value < 1
               ? absl::OkStatus()
               : InvalidArgument(name, " is ", value, "; it must be at least 0 and less than 1");
  };
  return std::visit(
      [&]<typename Kind>(const Kind& settings) -> absl::Status {
        if constexpr (std::is_same_v<Kind, Sgd>) {
          return check_fraction("momentum", settings.momentum);
        } else {
          RETURN_IF_ERROR(check_fraction("beta1", settings.beta1));
          RETURN_IF_ERROR(check_fraction("beta2", settings.beta2));
          if (std::isnormal(static_cast<float>(settings.epsilon)) && settings.epsilon > 0)
            return absl::OkStatus();
          return InvalidArgument("epsilon is ", settings.epsilon,
                                 "; it must be a positive float32");
        }
      },
      optimizer);
}

const char* NameOf(const Optimizer& optimizer) {
  return std::array{"sgd", "adamw", "lamb"}[optimizer.index()];
}

}  // namespace pipeshard
