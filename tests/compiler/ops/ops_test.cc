// For every op: its gradients against finite differences, and its factor rule against the op.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/autodiff.h"
#include "tests/support/op_cases.h"
#include "tests/support/random_values.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

// An interval of one factor of a tensor, as positions in the whole. All of them if it lacks it.
struct Piece {
  Piece(const TensorType& whole, const std::optional<DimFactor>& place, Interval interval)
      : type(whole) {
    Strided view = Strided::Dense(whole);
    if (place) {
      const int64_t inner = place->inner * view.strides[place->dim];
      view = view.Reshaped({NumElements(whole.shape) / place->size / inner, place->size, inner})
                 .value()
                 .Sliced(1, interval.begin, interval.end);
      type.shape[place->dim] = whole.shape[place->dim] / place->size * interval.size();
    }
    positions = view.Positions();
  }

  TensorType type;
  std::vector<int64_t> positions;
};

double Combine(Partial::Kind kind, double a, double b) {
  if (kind == Partial::Kind::kLogSumExp) return std::log(std::exp(a) + std::exp(b));
  return kind == Partial::Kind::kMax ? std::max(a, b) : a + b;
}

// Runs an op on two intervals of a factor, and puts the results together as its rule says.
std::vector<Array> EvaluateSplit(const Op& op, const OpTypes& types, const FactorRule& rule,
                                 int factor, const std::vector<Array>& operands) {
  const FactorRule::Part part = {factor, rule.factors[factor].size};
  std::vector<Array> whole(types.results.begin(), types.results.end());
  for (const Interval& interval : SplitEvenly(part.size, 2)) {
    std::vector<Array> tiles;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Piece piece(types.operands[i], rule.PlaceOf(rule.operands[i], part), interval);
      std::ranges::transform(piece.positions, tiles.emplace_back(piece.type).values.begin(),
                             [&](int64_t position) { return operands[i][position]; });
    }
    Operands pointers;
    for (const Array& tile : tiles) pointers.push_back(&tile);
    std::vector<Piece> pieces;
    std::vector<Array> results;
    for (size_t i = 0; i < whole.size(); ++i) {
      pieces.emplace_back(types.results[i], rule.PlaceOf(rule.results[i], part), interval);
      results.emplace_back(pieces.back().type);
    }
    EXPECT_OK(op.Evaluate(pointers, results));
    for (size_t i = 0; i < whole.size(); ++i) {
      const bool is_reduced = interval.begin > 0 && pieces[i].type == types.results[i];
      for (int64_t k = 0; k < results[i].size(); ++k) {
        double& total = whole[i][pieces[i].positions[k]];
        total = is_reduced ? Combine(rule.factors[factor].reduction, total, results[i][k])
                           : results[i][k];
      }
    }
  }
  return whole;
}

class OpTest : public testing::TestWithParam<OpCase> {
 protected:
  void SetUp() override {
    for (const Shape& shape : GetParam().operands) {
      const std::string name = absl::StrCat("x", operands_.size());
      operands_.push_back(graph_.Input(name, {DType::kFloat32, shape}));
      sources_[name] = RandomArray(operands_.back().type(), random_);
    }
    // Unequal factors, so that a gradient that mixes elements up is noticed.
    const Value result = GetParam().build(operands_);
    sources_["factors"] = RandomArray(result.type(), random_);
    loss_ = SumAll(result * graph_.Input("factors", result.type()));
    ASSERT_OK(graph_.status());
    gradients_ = Differentiate(loss_, operands_);
    ASSERT_OK(graph_.status());
  }

  Array Evaluate(Value value) {
    return ReferenceEvaluator(module_, sources_).Evaluate(Module::IdOf(value)).value();
  }

  double Slope(double& element) {
    constexpr double kStep = 1e-6;
    const double original = std::exchange(element, element + kStep);
    const double above = Evaluate(loss_)[0];
    element = original - kStep;
    const double below = Evaluate(loss_)[0];
    element = original;
    return (above - below) / (2 * kStep);
  }

  std::mt19937 random_{7};
  Graph graph_;
  Module& module_ = ModuleOf(graph_);
  std::vector<Value> operands_;
  NamedArrays sources_;
  Value loss_;
  std::vector<Value> gradients_;
};

TEST_P(OpTest, GradientsMatchFiniteDifferences) {
  ASSERT_TRUE(gradients_[0].valid());
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Array gradient =
        gradients_[i].valid() ? Evaluate(gradients_[i]) : Array(operands_[i].type());
    ASSERT_EQ(gradient.type, operands_[i].type());
    for (int64_t k = 0; k < gradient.size(); ++k) {
      const double slope = Slope(sources_[absl::StrCat("x", i)][k]);
      ASSERT_NEAR(gradient[k], slope, 1e-6 * (1 + std::abs(slope)))
          << "operand " << i << ", element " << k;
    }
  }
}

TEST_P(OpTest, EachFactorSplitsAsItsRuleSays) {
  int splits = 0;
  for (const NodeId id : module_.node_ids()) {
    const Node& node = module_.node(id);
    const OpTypes types = module_.TypesOf(node);
    // The reference is not told its tile. Tests of kernels and of training cover the factors that
    // need it.
    const FactorRule rule = node.op->Factors(types).WithoutPositions();
    std::vector<Array> operands;
    for (Value operand : module_.Handles(node.operands)) operands.push_back(Evaluate(operand));
    for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
      if (!rule.factors[factor].splittable || rule.factors[factor].size < 2) continue;
      ++splits;
      const std::vector<Array> results = EvaluateSplit(*node.op, types, rule, factor, operands);
      for (size_t i = 0; i < results.size(); ++i) {
        EXPECT_THAT(results[i].values,
                    testing::Pointwise(testing::DoubleNear(1e-9),
                                       Evaluate(module_.Handle(node.results[i])).values))
            << node.op->ToString() << ", factor " << factor;
      }
    }
  }
  EXPECT_GT(splits, 0);
}

INSTANTIATE_TEST_SUITE_P(Table, OpTest, testing::ValuesIn(OpCases()),
                         testing::PrintToStringParamName());

TEST(Builder, TheFirstMistakeNamesTheOpAndItsShapes) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {8, 3}});
  graph.Output("y", Relu(MatMul(x, graph.Weight("w", {4, 2}, {}))));
  EXPECT_TRUE(IsRefused(graph.status(), "matmul(float32[8,3], float32[4,2])"));
}

// The gradient of the sum of f'(x), at x = {1, 2}.
absl::StatusOr<Array> SecondDerivative(Value (*function)(Value)) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {1, 1, 1, 2}});
  const Value first = Differentiate(SumAll(function(x)), {x})[0];
  const Value second = Differentiate(SumAll(first), {x})[0];
  RETURN_IF_ERROR(graph.status());
  const auto read = [&](const Node& /*input*/) { return Array(Tensor::Floats(x.shape(), {1, 2})); };
  return Evaluator(ModuleOf(graph), read, Evaluator::Precision::kDevice)
      .Evaluate(Module::IdOf(second));
}

TEST(Autodiff, ASecondDerivativeIsRightOrRefused) {
  EXPECT_EQ(SecondDerivative([](Value x) { return x * x * x; })->values,
            (std::vector<double>{6, 12}));
  EXPECT_EQ(SecondDerivative([](Value x) { return x * x * Detach(x); })->values,
            (std::vector<double>{2, 4}));
  for (const auto function : std::initializer_list<Value (*)(Value)>{
           Softmax, [](Value x) { return RmsNorm(x, Broadcast(ScalarLike(x, 1), {2})); },
           [](Value x) { return Attention(Detach(x), Detach(x), x * x); }}) {
    EXPECT_TRUE(IsRefused(SecondDerivative(function), "no second derivative"));
  }
}

TEST(Builder, AShapeThatOverflowsIsRefused) {
  Graph graph;
  graph.Weight("w", {int64_t{1} << 40, int64_t{1} << 40}, {});
  EXPECT_TRUE(IsRefused(graph.status(), "state w"));
}

}  // namespace
}  // namespace pipeshard
