#include "pipeshard/compiler/passes/fp8.h"

#include <cfloat>
#include <cmath>
#include <deque>
#include <set>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

constexpr int64_t kFp8Batch = 8;

Module Float8Step(const Training& training) {
  return SetPrecision(SplitBatch(BuildTrainingStep(training).value(), kFp8Batch).value(),
                      Precision::kFloat8);
}

Training GptTraining() {
  return {.model = BuildGpt({2, 16, 2, 4, 11}, kFp8Batch).value(), .precision = Precision::kFloat8};
}

// Steps of y = x w in the reference evaluation, with a weight of 0.5 that stays.
class OneProduct {
 public:
  OneProduct() {
    Graph graph;
    const Value x = graph.Input("x", {DType::kFloat32, {kFp8Batch, 2}});
    graph.Output("y", MatMul(x, graph.Weight("w", {2, 2}, {.mean = 0.5})));
    module_ = Float8Step({graph, MeanSquaredError{}});
    Assign(&StateEntry::initial);
  }

  // Every element of x and of the labels is the given number.
  void Step(double x, double label) {
    inputs_ = {{"x", x}, {kLabelsInput, label}};
    for (const char* name : {kBeta1GapSetting, kBeta2GapSetting, kEpsilonSetting})
      inputs_[name] = 1;
    Assign(&StateEntry::updated);
  }

  double Scale(const std::string& tensor) const { return state_.at("w@" + tensor + "_scale")[0]; }
  double Output(const std::string& name) const { return outputs_.at(name); }
  std::map<std::string, std::vector<double>> State() const {
    std::map<std::string, std::vector<double>> values;
    for (const auto& [name, array] : state_) values[name] = array.values;
    return values;
  }

 private:
  Array Source(const Node& node) {
    const ModuleTables& tables = module_.tables();
    if (const auto* state = node.As<StateSource>()) {
      return state_.at(tables.state[state->index].description.name());
    }
    Array array(module_.value(node.results[0]).type);
    std::ranges::fill(array.values,
                      inputs_[tables.inputs[node.As<InputSource>()->index].description.name()]);
    return array;
  }

  void Assign(int StateEntry::*next) {
    Evaluator evaluator(
        module_, [&](const Node& node) { return Source(node); }, Evaluator::Precision::kDevice);
    std::map<std::string, Array> state;
    for (const StateEntry& entry : module_.tables().state) {
      state[entry.description.name()] = evaluator.Evaluate(entry.*next).value();
    }
    for (const OutputEntry& output : module_.tables().outputs) {
      if (!state_.empty()) outputs_[output.name] = evaluator.Evaluate(output.value).value()[0];
    }
    state_ = std::move(state);
  }

  Module module_;
  std::map<std::string, double> inputs_;  // A setting is 0.
  std::map<std::string, Array> state_;
  std::map<std::string, double> outputs_;
};

TEST(Fp8Test, AScaleFitsTheLargestAmaxOfItsHistory) {
  OneProduct model;
  std::deque<float> history;
  for (int step = 0; step < 3 * kAmaxHistory; ++step) {
    const float x = step == 5 ? -300 : 1 + static_cast<float>(step * 7 % 11) / 3;
    model.Step(x, 0);
    history.push_back(std::abs(x));
    if (std::ssize(history) > kAmaxHistory) history.pop_front();
    ASSERT_EQ(model.Scale("input"), 448 / std::ranges::max(history)) << "step " << step;
    ASSERT_EQ(model.Scale("weight"), 448 / 0.5);
  }
}

TEST(Fp8Test, AStepUsesTheScaleOfTheStepBefore) {
  OneProduct model;
  model.Step(1, 0);
  // The mean is over 16 squares.
  EXPECT_EQ(model.Scale("gradient"), 57344 / (2.0 / 16));
  model.Step(4, 0);
  EXPECT_FLOAT_EQ(model.Output(kLossFetch), 1) << "4 saturates at the old amax";
  model.Step(4, 0);
  EXPECT_FLOAT_EQ(model.Output(kLossFetch), 16);
}

TEST(Fp8Test, ZeroKeepsTheScaleAndAnOverflowGivesTheLargest) {
  OneProduct model;
  const double first = model.Scale("input");
  model.Step(0, 1);
  EXPECT_EQ(model.Scale("input"), first);
  model.Step(1e-37, 1);
  EXPECT_EQ(model.Scale("input"), FLT_MAX);
}

TEST(Fp8Test, NeitherASkippedStepNorAnInfiniteAmaxLeavesATrace) {
  OneProduct model;
  model.Step(2, 0);
  const auto before = model.State();
  model.Step(100, NAN);
  ASSERT_EQ(model.Output(kUpdatedFetch), 0);
  EXPECT_EQ(model.State(), before);
  model.Step(INFINITY, 0);
  ASSERT_EQ(model.Output(kUpdatedFetch), 1);
  EXPECT_EQ(model.State().at("w@input_amax"), before.at("w@input_amax"));
  EXPECT_EQ(model.Scale("input"), 448 / 2);
}

TEST(Fp8Test, SmallGradientsSurviveTheFirstStep) {
  OneProduct model;
  model.Step(0x1p-6, 0x1p-6 + 0x1p-17);
  // The output's gradient is 2^-20, under the least E5M2. The weight has 4 sums over 8 rows.
  EXPECT_FLOAT_EQ(model.Output(kGradNormFetch), 2 * 8 * 0x1p-6 * 0x1p-20);
}

TEST(Fp8Test, AProductSharesThreeTensorsWithItsGradients) {
  const Module step = Float8Step(GptTraining());
  std::map<DType, std::map<int, int>> uses;
  for (const NodeId id : step.node_ids()) {
    const Node& node = step.node(id);
    if (node.As<Product>() == nullptr) continue;
    for (int i : {0, 1}) ++uses[step.value(node.operands[i]).type.dtype][node.operands[i]];
  }
  constexpr size_t kProducts = 2 * 4 + 1;
  ASSERT_EQ(uses.size(), 2U);
  EXPECT_EQ(uses[DType::kFloat8E4M3].size(), 2 * kProducts);
  EXPECT_EQ(uses[DType::kFloat8E5M2].size(), kProducts);
  for (const auto& [dtype, counts] : uses) {
    EXPECT_THAT(counts, testing::Each(testing::Pair(testing::_, 2)));
  }
}

TEST(Fp8Test, Zero1GathersTheWeightsOfProductsInOneByte) {
  const proto::Plan plan =
      MessageOf(Compile(GptTraining(), Mesh(1, 2), {.stages = 1, .sharding = Sharding::kZero1}));
  std::map<proto::ElementType, int> gathers;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      if (kernel.collective().kind() == proto::Collective::ALL_GATHER) {
        ++gathers[kernel.inputs(0).type()];
      }
    }
  }
  EXPECT_GE(gathers[proto::FLOAT8_E4M3], 2 * 4 + 1);
  EXPECT_EQ(gathers[proto::BFLOAT16], 0);
}

}  // namespace
}  // namespace pipeshard
