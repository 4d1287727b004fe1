#include "pipeshard/compiler/passes/precision.h"

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops/windowed.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "tests/support/random_values.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

constexpr int64_t kBatch = 3;
constexpr int64_t kLayers = 2;

Module SplitStep(const Graph& graph, const Loss& loss) {
  return SplitBatch(BuildTrainingStep({graph, loss}).value(), kBatch).value();
}

Graph TinyGpt() { return BuildGpt({kLayers, 8, 2, 4, 11}, kBatch).value(); }

bool IsNarrow(const Module& module, int value) {
  return module.value(value).type.dtype == DType::kBFloat16;
}

bool IsWeightCast(const Module& module, const Node& node) {
  const auto* pointwise = node.As<PointwiseFunction>();
  return pointwise != nullptr && pointwise->function == proto::FN_CAST &&
         IsNarrow(module, node.results[0]) && !IsPerMicrobatch(module, node.results[0]);
}

std::vector<const Node*> NodesOf(const Module& module) {
  std::vector<const Node*> nodes(module.node_count());
  for (const NodeId id : module.node_ids()) nodes[id.value()] = &module.node(id);
  return nodes;
}

int64_t CountCasts(const Module& module) {
  return std::ranges::count_if(NodesOf(module),
                               [&](const Node* node) { return IsWeightCast(module, *node); });
}

int NamedValue(const Module& module, const std::string& name) {
  return std::ranges::find(module.tables().names, name, &OutputEntry::name)->value;
}

// Everything about each node that is not a cast, but for its types and its operands' numbers.
std::vector<std::string> MeshAssignment(const Module& module) {
  std::vector<std::string> lines;
  for (const Node* node : NodesOf(module)) {
    if (IsWeightCast(module, *node)) continue;
    const auto& [name, role, forward, operand] = node->origin;
    std::string line =
        absl::StrCat(node->op->ToString(), " ", name, " ", static_cast<int>(role), " ", operand);
    if (forward.valid()) absl::StrAppend(&line, " after ", module.node(forward).op->ToString());
    for (const std::vector<int>* values : {&node->operands, &node->results}) {
      for (int value : *values) {
        const ValueInfo& info = module.value(value);
        absl::StrAppend(&line, " ", ShapeToString(info.type.shape), info.layout.ToString());
      }
    }
    lines.push_back(line);
  }
  return lines;
}

void ExpectGptTypes(const Module& module) {
  const auto is_narrow = [&](int value) { return IsNarrow(module, value); };
  int products = 0;
  for (const Node* node : NodesOf(module)) {
    SCOPED_TRACE(absl::StrCat(node->op->ToString(), " at ", node->origin.name));
    const bool is_forward = node->origin.role == Role::kForward;
    if (node->As<Product>() != nullptr) {
      ++products;
      EXPECT_TRUE(is_narrow(node->operands[0]) && is_narrow(node->operands[1]));
      EXPECT_EQ(is_narrow(node->results[0]), is_forward || node->origin.operand == 0);
    } else if (node->As<Attending>() != nullptr) {
      EXPECT_TRUE(std::ranges::all_of(node->results, is_narrow));
    } else if (node->As<Normalization>() != nullptr && is_forward) {
      EXPECT_THAT(node->results, testing::ElementsAre(testing::Truly(is_narrow),
                                                      testing::Not(testing::Truly(is_narrow))));
    } else if (node->op->IsView()) {
      EXPECT_EQ(is_narrow(node->results[0]), is_narrow(node->operands[0]));
    } else if (node->As<RowStatistic>() != nullptr) {
      EXPECT_FALSE(is_narrow(node->results[0]));
    } else if (IsSource(*node) || node->origin.role == Role::kOptimizer) {
      EXPECT_TRUE(std::ranges::none_of(node->operands, is_narrow));
      EXPECT_TRUE(std::ranges::none_of(node->results, is_narrow));
    }
  }
  constexpr int64_t kMatrices = 4 * kLayers + 1;
  EXPECT_EQ(products, 3 * kMatrices);
  EXPECT_EQ(CountCasts(module), kMatrices);
}

TEST(PrecisionTest, Float32ChangesNothing) {
  const Module step = SplitStep(TinyGpt(), CrossEntropy{});
  EXPECT_EQ(SetPrecision(step, Precision::kFloat32).ToString(), step.ToString());
}

TEST(PrecisionTest, ProductsReadBFloat16AndSumsStayFloat32) {
  const Module whole = KeepBatchWhole(BuildTrainingStep({TinyGpt()}).value(), kBatch);
  for (const Module& step : {SplitStep(TinyGpt(), CrossEntropy{}), whole}) {
    const Module narrow = SetPrecision(step, Precision::kBFloat16);
    ExpectGptTypes(narrow);
    EXPECT_EQ(MeshAssignment(narrow), MeshAssignment(step));
  }
}

TEST(PrecisionTest, ConvolutionsReadBFloat16AndTheirWeightsGetFloat32Gradients) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {kBatch, 2, 5, 5}});
  graph.Output("y",
               Convolution(x * graph.Weight("gain", {1}, {}), graph.Weight("w", {3, 2, 2, 2}, {})));
  const Module narrow = SetPrecision(SplitStep(graph, MeanSquaredError{}), Precision::kBFloat16);
  std::vector<bool> results;
  for (const Node* node : NodesOf(narrow)) {
    if (!IsConvolution(*node)) continue;
    EXPECT_TRUE(IsNarrow(narrow, node->operands[0]) && IsNarrow(narrow, node->operands[1]));
    results.push_back(IsNarrow(narrow, node->results[0]));
  }
  EXPECT_THAT(results, testing::UnorderedElementsAre(true, true, false));
}

TEST(PrecisionTest, ViewsOfAWeightShareItsCast) {
  Graph graph;
  const Value weight = graph.Weight("w", {2, 4, 4}, {});
  const Value first = Reshape(Slice(weight, 0, 0, 1), {4, 4});
  const Value second = Reshape(Slice(weight, 0, 1, 2), {4, 4});
  const Value x = graph.Input("x", {DType::kFloat32, {kBatch, 4}});
  const Value hidden = graph.Name("hidden", Linear(x, first));
  graph.Output("y", graph.Name("y", MatMul(hidden, second) + Sum(second, {0})));
  const Module step = SplitStep(graph, MeanSquaredError{});
  const Module narrow = SetPrecision(step, Precision::kBFloat16);

  EXPECT_EQ(CountCasts(narrow), 1);
  // The cast, and the two views that the sum needs in float32.
  EXPECT_EQ(narrow.node_count(), step.node_count() + 3);
  EXPECT_TRUE(IsNarrow(narrow, NamedValue(narrow, "hidden")));
  EXPECT_TRUE(IsNarrow(narrow, NamedValue(narrow, "y")));
  for (const Node* node : NodesOf(narrow)) {
    if (node->As<Product>() != nullptr && node->origin.role == Role::kForward) {
      EXPECT_TRUE(IsNarrow(narrow, node->operands[1]));
    }
    // The sum of the weight, and that of the squared errors.
    if (node->As<Reduction>() != nullptr && node->origin.role == Role::kForward) {
      EXPECT_FALSE(IsNarrow(narrow, node->operands[0]));
    }
  }
}

TEST(PrecisionTest, AnglesMasksAndStatisticsStayFloat32) {
  Graph graph;
  const Value positions = graph.Input("positions", {DType::kFloat32, {kBatch, 1, 4, 1}});
  const Value mask = graph.Input("mask", {DType::kFloat32, {kBatch, 1, 4, 4}});
  const Value angles =
      graph.Name("angles", MatMul(positions, graph.Weight("frequencies", {1, 2}, {})));
  const Value x = graph.Name("sines", Sin(Concat({angles, angles}, -1)));
  const Value bias = graph.Name("bias", mask + graph.Weight("bias", {4, 4}, {}));
  const Value scores = graph.Name("scores", Attention(x, x, x, {.mask = bias}) + mask);
  const Value weights = graph.Name("weights", Softmax(scores));
  const Value deviation = graph.Name("deviation", Sqrt(Mean(weights * weights, {-1})));
  graph.Output("y", graph.Name("y", weights / deviation));
  const Module narrow = SetPrecision(SplitStep(graph, MeanSquaredError{}), Precision::kBFloat16);

  EXPECT_EQ(CountCasts(narrow), 0);
  for (const char* name : {"angles", "sines", "bias", "scores", "deviation"}) {
    EXPECT_FALSE(IsNarrow(narrow, NamedValue(narrow, name))) << name;
  }
  for (const char* name : {"weights", "y"}) {
    EXPECT_TRUE(IsNarrow(narrow, NamedValue(narrow, name))) << name;
  }
}

TEST(PrecisionTest, TheReferenceRoundsOnlyWhenItPlaysADevice) {
  const Module step = SplitStep(TinyGpt(), CrossEntropy{});
  const Module narrow = SetPrecision(step, Precision::kBFloat16);
  const auto loss = [](const Module& module, Evaluator::Precision precision) {
    const auto draw = [&](const Node& node) {
      std::seed_seq seed(node.origin.name.begin(), node.origin.name.end());
      std::mt19937 random(seed);
      return RandomArray(module.value(node.results[0]).type, random);
    };
    return Evaluator(module, draw, precision).Evaluate(module.tables().outputs[0].value).value()[0];
  };
  const double exact = loss(step, Evaluator::Precision::kDouble);
  EXPECT_EQ(loss(narrow, Evaluator::Precision::kDouble), exact);
  const double rounded = loss(narrow, Evaluator::Precision::kDevice);
  EXPECT_NEAR(rounded, exact, 0x1p-6 * exact);
  EXPECT_GT(std::abs(rounded - exact), 0x1p-18 * exact);
}

}  // namespace
}  // namespace pipeshard
