// State is updated in place. That is safe because an old value is read only by the ops that make
// its own new value: every other op reads the new one.
#include "pipeshard/compiler/passes/optimizer.h"

#include <array>
#include <cmath>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;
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
  for (const auto& [weight, gradient] : gradients) {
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

  void Apply(const Sgd& /*sgd*/, const std::vector<WeightGradient>& gradients) {
    for (const auto& [weight, gradient] : gradients) {
      Follow(weight);
      Assign(weight, weight - rate_ * (gradient * clip_ + decay_ * weight));
    }
  }

  void Apply(const AdamW& /*adam*/, const std::vector<WeightGradient>& gradients) {
    const Value old_steps = NewState("@steps", {});
    const Value steps = Maximum(Assign(old_steps, old_steps + 1), one_);
    // 1 - beta^steps, without the cancellation that float32 would suffer.
    const auto correction = [&](double beta) {
      return -Pointwise(proto::FN_EXPM1, {steps * std::log(beta)}, DType::kFloat32);
    };
    const Value step_size = rate_ / correction(kBeta1);
    const Value root_scale = one_ / Sqrt(correction(kBeta2));
    const Value kept = one_ - rate_ * decay_;
    for (const auto& [weight, gradient] : gradients) {
      Follow(weight);
      const std::string name = EntryOf(weight).description.name();
      const Value clipped = gradient * clip_;
      Value mean = NewState(name + "@mean", weight.shape());
      mean = Assign(mean, mean + (clipped - mean) * (1 - kBeta1));
      Value square = NewState(name + "@square", weight.shape());
      square = Assign(square, square * kBeta2 + clipped * clipped * (1 - kBeta2));
      Assign(weight, weight * kept - step_size * mean / (Sqrt(square) * root_scale + kEpsilon));
    }
  }

 private:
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

const char* NameOf(const Optimizer& optimizer) {
  return std::array{"sgd", "adamw"}[optimizer.index()];
}

}  // namespace pipeshard
