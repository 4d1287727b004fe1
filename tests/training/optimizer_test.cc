// Optimizers, against their formulas written out in float64.
#include <cmath>
#include <numeric>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/plan/query/plan_access.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

using Numbers = std::vector<double>;
// Changes a weight, given its clipped gradient. Steps count from 1.
using Rule = std::function<void(const std::string& name, int step, Numbers& weight,
                                const Numbers& gradient)>;

constexpr int kOptimizerSteps = 3;
constexpr double kRate = 0.02;
constexpr double kDecay = 0.1;
constexpr double kClipNorm = 0.5;

Graph Model() {
  return BuildGpt({.layers = 2, .hidden = 12, .heads = 3, .seq = 4, .vocab = 7}, 6).value();
}
double DecayOf(const std::string& name) {
  return name.find("ln_") == std::string::npos ? kDecay : 0;
}
double Norm(const Numbers& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

// Gradients come from the reference, as what plain SGD at a rate of 1 takes away.
NamedArrays Follow(const Rule& rule, NamedArrays sources) {
  const Module plain =
      BuildTrainingStep({Model(), CrossEntropy{}, Sgd{.lr = 1}, kClipNorm}).value();
  for (int step = 1; step <= kOptimizerSteps; ++step) {
    NamedArrays next = sources;
    Evaluator evaluator = ReferenceEvaluator(plain, sources);
    for (const StateEntry& state : plain.tables().state) {
      const std::string& name = state.description.name();
      Numbers gradient = sources.at(name).values;
      std::ranges::transform(gradient, evaluator.Evaluate(state.updated).value().values,
                             gradient.begin(), std::minus());
      rule(name, step, next.at(name).values, gradient);
    }
    sources = std::move(next);
  }
  return sources;
}

void ExpectToFollow(const Optimizer& optimizer, const Rule& rule,
                    const std::vector<TestLayout>& layouts) {
  TrainingCase training_case = {
      {.model = Model(), .optimizer = optimizer, .clip_norm = kClipNorm, .no_decay = "ln_"},
      {},
      kOptimizerSteps};
  training_case.given = SourcesOf(training_case, BuildTrainingStep(training_case.training).value());
  const NamedArrays want = Follow(rule, training_case.given);
  for (const TestLayout& layout : layouts) {
    ASSERT_OK_AND_ASSIGN(const Outcome got, Train(training_case, layout));
    for (const auto& [name, weight] : got.weights) {
      EXPECT_THAT(Array(weight).values,
                  testing::Pointwise(testing::DoubleNear(2e-5), want.at(name).values))
          << name << ", " << layout.ToString();
    }
  }
}

TEST(Optimizers, SgdWithMomentum) {
  std::map<std::string, Numbers> velocities;
  const Rule rule = [&](const std::string& name, int /*step*/, Numbers& weight,
                        const Numbers& gradient) {
    Numbers& velocity = velocities.try_emplace(name, weight.size()).first->second;
    for (size_t i = 0; i < weight.size(); ++i) {
      velocity[i] = 0.9 * velocity[i] + gradient[i] + DecayOf(name) * weight[i];
      weight[i] -= kRate * velocity[i];
    }
  };
  ExpectToFollow(Sgd{kRate, kDecay, 0.9}, rule, {{{2, 2}, {2, 2, {}, Sharding::kZero1}}});
}

// The epsilon is large, since a gradient that is only rounding noise would otherwise count in full.
Rule AdamRule(bool trusts_norms) {
  return [=, means = std::map<std::string, Numbers>(), squares = std::map<std::string, Numbers>()](
             const std::string& name, int step, Numbers& weight, const Numbers& gradient) mutable {
    Numbers& mean = means.try_emplace(name, weight.size()).first->second;
    Numbers& square = squares.try_emplace(name, weight.size()).first->second;
    Numbers change(weight.size());
    for (size_t i = 0; i < weight.size(); ++i) {
      mean[i] = 0.8 * mean[i] + 0.2 * gradient[i];
      square[i] = 0.95 * square[i] + 0.05 * gradient[i] * gradient[i];
      change[i] = mean[i] / (1 - std::pow(0.8, step)) /
                      (std::sqrt(square[i] / (1 - std::pow(0.95, step))) + 1e-3) +
                  DecayOf(name) * weight[i];
    }
    const double ratio = trusts_norms && DecayOf(name) > 0 ? Norm(weight) / Norm(change) : 1;
    for (size_t i = 0; i < weight.size(); ++i) weight[i] -= kRate * ratio * change[i];
  };
}

TEST(Optimizers, AdamWithOtherBetas) {
  ExpectToFollow(AdamW{kRate, kDecay, 0.8, 0.95, 1e-3}, AdamRule(false), {{{1, 2}}});
}

TEST(Optimizers, LambUnderEveryLayout) {
  std::vector<TestLayout> layouts = {
      {{1, 1}}, {{2, 2}, {4, 3, Schedule::kZeroBubbleV}}, {{2, 3}, {2, 2}, 0, /*scramble=*/1}};
  for (Sharding sharding :
       {Sharding::kData, Sharding::kZero1, Sharding::kZero3, Sharding::kTensor}) {
    layouts.push_back({{1, 5}, {2, 2, {}, sharding}});
  }
  layouts.push_back(
      {{2, 3},
       {.sharding = Sharding::kZero1, .meshes = {{2, 3}}, .column_sharding = Sharding::kTensor}});
  ExpectToFollow(Lamb{kRate, kDecay, 0.8, 0.95, 1e-3}, AdamRule(true), layouts);
}

TEST(Optimizers, LambShardsItsStateAndSumsItsNormsInOneBatch) {
  const Training training = {Model(), CrossEntropy{}, Lamb{}};
  ASSERT_OK_AND_ASSIGN(const Plan plan,
                       Compile(training, VirtualMesh::Local({1, 2}).value(), {1, 1}));
  const proto::Plan& message = PlanAccess::Message(plan);
  EXPECT_NE(message.stages(0).state_sharding(), "none");
  const auto update = std::ranges::find(message.task_sets(), "update", &proto::TaskSet::name);
  std::vector<bool> joins;
  for (const proto::Kernel& kernel : message.tasks(update->tasks(0)).kernels()) {
    if (kernel.has_collective()) joins.push_back(kernel.collective().joins_previous());
  }
  EXPECT_GE(joins.size(), 16);
  EXPECT_EQ(std::ranges::count(joins, false), 1);
}

TEST(Optimizers, BadConstantsAreRefused) {
  EXPECT_TRUE(
      IsRefused(BuildTrainingStep({Model(), CrossEntropy{}, Sgd{.momentum = 1}}), "momentum is 1"));
  EXPECT_TRUE(
      IsRefused(BuildTrainingStep({Model(), CrossEntropy{}, Lamb{.epsilon = 0}}), "epsilon is 0"));
  EXPECT_TRUE(
      IsRefused(BuildTrainingStep({.model = Model(), .no_decay = "beta"}), "matches no weight"));
}

}  // namespace
}  // namespace pipeshard
