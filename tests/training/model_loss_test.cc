// Imported models that take their own labels.
#include "pipeshard/compiler/compile.h"
#include "tests/compiler/import/onnx/support.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

using Nodes = std::vector<std::string>;

const std::vector<int64_t> kNoLabels(4, -100);
const TestLayout kSplit = {{2, 2}, {2, 2}};

// `loss` makes "y" from the scores and the labels. The weights decay, so that any update shows.
TrainingCase Classifier(const Nodes& loss, const std::vector<int64_t>& labels) {
  const Tensor ones = Tensor::Floats({3, 3}, std::vector(9, 1.0F));
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"4", "3"}).Input("labels", DType::kInt64, {"4"});
  model.Initializer("first", ones);
  model.Initializer("second", ones);
  model.Node("inner = MatMul(x, first)").Node("hidden = Tanh(inner)");
  model.Node("scores = MatMul(hidden, second)");
  for (const std::string& node : loss) model.Node(node);
  return {{model.Import().value(), ModelLoss{}, Sgd{.lr = 0.1, .weight_decay = 0.1}},
          {{"labels", Array(Tensor::Integers({4}, labels))}, {"first", Array(ones)}},
          /*steps=*/1};
}

bool HasChanged(const Outcome& outcome) {
  return Array(outcome.weights.at("first")).values != std::vector(9, 1.0);
}

std::vector<Nodes> MeansOverLabels() {
  return {
      {"y = SoftmaxCrossEntropyLoss(scores, labels)"},
      {"logs = LogSoftmax(scores)", "costs = Cast([1 2 3]) to=1",
       "y = NegativeLogLikelihoodLoss(logs, labels, costs)"},
      {"a = SoftmaxCrossEntropyLoss(scores, labels)", "b = SoftmaxCrossEntropyLoss(hidden, labels)",
       "sum = Add(a, b)", "half = Div(sum, 2.0)", "y = Reshape(half, [1])"},
  };
}

TEST(ModelLoss, AStepWithoutLabelsChangesNothing) {
  for (const Nodes& loss : MeansOverLabels()) {
    SCOPED_TRACE(loss.back());
    ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(Classifier(loss, kNoLabels), kSplit));
    EXPECT_EQ(outcome.steps[0].loss, 0);
    EXPECT_TRUE(outcome.steps[0].skipped);
    EXPECT_FALSE(HasChanged(outcome));
  }
}

TEST(ModelLoss, OneLabelIsEnoughToTrain) {
  for (const Nodes& loss : MeansOverLabels()) {
    SCOPED_TRACE(loss.back());
    const TrainingCase one_label = Classifier(loss, {-100, -100, -100, 2});
    ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(one_label, {{1, 1}, {}}));
    EXPECT_TRUE(HasChanged(outcome));
    ExpectAsUnsplit(one_label, {kSplit});
  }
}

TEST(ModelLoss, AnotherTermTrainsWithoutLabels) {
  const Nodes loss = {"a = SoftmaxCrossEntropyLoss(scores, labels)",
                      "b = ReduceSumSquare(scores) keepdims=0", "y = Add(a, b)"};
  ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(Classifier(loss, kNoLabels), kSplit));
  EXPECT_FALSE(outcome.steps[0].skipped);
  EXPECT_TRUE(HasChanged(outcome));
}

}  // namespace
}  // namespace pipeshard
