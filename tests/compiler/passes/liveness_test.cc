// Skipping changes no loss and no gradient, and skips what it should. The reference gives zeros
// for the rows that a product may skip.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/losses.h"
#include "pipeshard/compiler/passes/attention.h"
#include "pipeshard/compiler/passes/autodiff.h"
#include "pipeshard/compiler/passes/liveness/dead_rows.h"
#include "pipeshard/compiler/passes/row_order.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "tests/support/random_values.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using testing::Each;
using testing::ElementsAre;

class LivenessTest : public ::testing::Test {
 protected:
  static constexpr int64_t kRows = 2;
  static constexpr int64_t kLength = 6;
  static constexpr int64_t kWidth = 4;
  static constexpr double kNone = -100;
  static constexpr int64_t kAll = -1;  // For a product that has no mask.

  // The first row is padded on the right, and the second on the left.
  LivenessTest() {
    Give("mask", {1, 1, 1, 1, 0, 0, /**/ 0, 0, 1, 1, 1, 1});
    Give("labels", {kNone, 1, 2, kNone, kNone, kNone, /**/ kNone, kNone, kNone, 3, 0, kNone});
  }

  void Give(const std::string& name, std::vector<double> values) {
    Array array({DType::kInt64, {kRows, kLength}});
    array.values = std::move(values);
    sources_.insert_or_assign(name, std::move(array));
  }

  Value Project(Value x) {
    const std::string name = absl::StrCat("w", weights_++);
    return Linear(x, graph_.Weight(name, {kWidth, kWidth}, {}),
                  graph_.Weight(name + " bias", {kWidth}, {}));
  }
  Value Attend(Value x, const AttentionOptions& options) {
    const auto heads = [&] { return SwapAxes(Reshape(Project(x), {kRows, kLength, 2, 2}), 1, 2); };
    const Value q = heads();
    const Value k = heads();
    return x + Reshape(SwapAxes(Attention(q, k, heads(), options), 1, 2), x.shape());
  }
  Value Loss(Value logits) {
    return WeightedMean(
        CrossEntropyOfLabels(Reshape(logits, {-1, kWidth}), Reshape(labels_, {-1}), {}));
  }
  Value KeyMask() { return Reshape(Cast(mask_, DType::kBool), {kRows, 1, 1, kLength}); }
  Value Bias(double hidden) { return Select(KeyMask(), ScalarLike(x_, 0), ScalarLike(x_, hidden)); }

  // The count of each product's live rows, in the order of the weights.
  std::vector<int64_t> LiveRowsOf(Value loss) {
    graph_.Output("loss", loss);
    EXPECT_OK(graph_.status());
    Module plain = PrepareAttention(Prune(ModuleOf(graph_)), {});
    Module skipping = SkipDeadRows(plain, kRows);
    EXPECT_OK(skipping.status());
    sources_.emplace("x", RandomArray(x_.type(), random_));
    for (const StateEntry& state : plain.tables().state)
      sources_.emplace(state.description.name(),
                       RandomArray(plain.value(state.value).type, random_));
    const std::vector<int64_t> counts = CountLive(skipping);
    EXPECT_THAT(LossAndGradients(skipping),
                testing::Pointwise(testing::DoubleNear(1e-12), LossAndGradients(plain)));
    return counts;
  }

  Graph graph_;
  const Value x_ = graph_.Input("x", {DType::kFloat32, {kRows, kLength, kWidth}});
  const Value mask_ = graph_.Input("mask", {DType::kInt64, {kRows, kLength}});
  const Value labels_ = graph_.Input("labels", {DType::kInt64, {kRows, kLength}});

 private:
  std::vector<int64_t> CountLive(const Module& module) {
    Evaluator evaluator = ReferenceEvaluator(module, sources_);
    std::vector<int64_t> counts;
    for (const NodeId id : module.node_ids()) {
      const Node& node = module.node(id);
      if (node.As<Routing>() != nullptr) {
        const Array experts = evaluator.Evaluate(node.operands[2]).value();
        counts.push_back(experts.dim(0) -
                         std::ranges::count(experts.values, kNoExpert) / experts.dim(1));
      }
      if (node.As<Product>() == nullptr) continue;
      counts.push_back(node.operands.size() == 2
                           ? kAll
                           : std::ranges::count(evaluator.Evaluate(node.operands[2])->values, 1));
    }
    return counts;
  }

  std::vector<double> LossAndGradients(Module& module) {
    std::vector<Value> weights;
    for (const StateEntry& state : module.tables().state)
      weights.push_back(module.Handle(state.value));
    const Value loss = module.Handle(module.tables().outputs[0].value);
    std::vector<Value> values = Differentiate(loss, weights);
    values.push_back(loss);
    Evaluator evaluator = ReferenceEvaluator(module, sources_);
    std::vector<double> numbers;
    for (const Value value : values) {
      if (!value.valid()) continue;
      const Array array = evaluator.Evaluate(Module::IdOf(value)).value();
      numbers.insert(numbers.end(), array.values.begin(), array.values.end());
    }
    return numbers;
  }

  NamedArrays sources_;
  std::mt19937 random_{3};
  int weights_ = 0;
};

TEST_F(LivenessTest, ACausalModelNeedsItsLabelsAndTheRealKeysBeforeThem) {
  const AttentionOptions options = {.causal = true, .mask = KeyMask()};
  const Value deep = Attend(Attend(Attend(x_, options), options), options);
  EXPECT_THAT(LiveRowsOf(Loss(Project(deep))), ElementsAre(6, 6, 6, 6, 6, 6, 4, 6, 6, 4));
}

TEST_F(LivenessTest, ALabelOnPaddingIsStillComputed) {
  Give("labels", {kNone, kNone, kNone, kNone, kNone, 1, /**/ kNone, 2, kNone, kNone, kNone, kNone});
  const AttentionOptions options = {.causal = true, .mask = KeyMask()};
  EXPECT_THAT(LiveRowsOf(Loss(Attend(Attend(x_, options), options))),
              ElementsAre(6, 4, 4, 2, 4, 4));
}

TEST_F(LivenessTest, AFiniteMaskHidesNothingFromAQueryThatSeesNoBetterKey) {
  Give("labels", {kNone, kNone, kNone, kNone, kNone, 1, /**/ kNone, 2, kNone, kNone, kNone, kNone});
  EXPECT_THAT(LiveRowsOf(Loss(Attend(x_, {.causal = true, .mask = Bias(-3e38)}))),
              ElementsAre(2, 6, 6));
}

TEST_F(LivenessTest, ARowOfOnlyPaddingIsKeptUnderAFiniteMask) {
  Give("mask", {1, 1, 1, 0, 0, 0, /**/ 0, 0, 0, 0, 0, 0});
  EXPECT_THAT(LiveRowsOf(Loss(Attend(x_, {.mask = Bias(-3e38)}))), ElementsAre(4, 9, 9));
}

TEST_F(LivenessTest, AMildBiasHidesNothing) {
  EXPECT_THAT(LiveRowsOf(Loss(Attend(x_, {.mask = Bias(-20)}))), ElementsAre(4, 12, 12));
}

TEST_F(LivenessTest, PaddingIsFoundInAMaskOfQueriesAndKeys) {
  const Value place = Iota(ModuleOf(graph_), {kLength});
  const Value near = Less(Abs(Reshape(place, {kLength, 1}) - place), ScalarLike(place, 3));
  EXPECT_THAT(LiveRowsOf(Loss(Attend(x_, {.mask = Minimum(near, KeyMask())}))),
              ElementsAre(4, 8, 8));
}

TEST_F(LivenessTest, PaddingThatAnotherRuleCanShowIsKept) {
  const Value place = Iota(ModuleOf(graph_), {kLength});
  const Value next = Equal(Reshape(place, {kLength, 1}) + 2, place);
  EXPECT_THAT(LiveRowsOf(Loss(Attend(x_, {.mask = Maximum(next, KeyMask())}))),
              ElementsAre(4, kAll, kAll));
}

TEST_F(LivenessTest, AClassifierNeedsOneQueryOfItsLastLayer) {
  const AttentionOptions options = {.mask = KeyMask()};
  const Value first = Slice(Project(Attend(Attend(x_, options), options)), 1, 0, 1);
  EXPECT_THAT(LiveRowsOf(SumAll(first * first)), ElementsAre(9, 8, 8, 2, 8, 8, 2));
}

TEST_F(LivenessTest, AClassifierThatPicksATokenNeedsOnlyTheRealOnesUpToIt) {
  Give("labels", {2, 0, 0, 0, 0, 0, /**/ -1, 0, 0, 0, 0, 0});
  const AttentionOptions options = {.causal = true, .mask = KeyMask()};
  const Value places = Reshape(Slice(labels_, 1, 0, 1), {kRows, 1, 1});
  const Value picked = GatherElements(Project(Attend(Attend(x_, options), options)),
                                      Broadcast(places, {kRows, 1, kWidth}), 1,
                                      /*wrap_negative=*/true);
  EXPECT_THAT(LiveRowsOf(SumAll(picked * picked)), ElementsAre(7, 7, 7, 2, 7, 7, 2));
}

TEST_F(LivenessTest, ATokenThatIsPickedTwiceCountsOnce) {
  Give("labels", {1, 1, 4, 1, 4, 1, /**/ 0, 5, -1, 3, -6, 0});
  const Value picked = GatherRows(Project(x_), labels_, /*wrap_negative=*/true);
  EXPECT_THAT(LiveRowsOf(SumAll(picked * picked)), ElementsAre(5));
}

TEST_F(LivenessTest, DeadTokensChooseNoExpert) {
  const Value tokens = Reshape(x_, {-1, 1, kWidth});
  const Value experts = SortedPlaces(Reshape(Project(x_), {-1, kWidth}), 1, 2, /*descending=*/true);
  const auto matrices = [&](const char* name) {
    return SwapAxes(graph_.Weight(name, {kWidth, kWidth, kWidth}, {}), 1, 2);
  };
  const Value hidden = RoutedProduct(tokens, matrices("up"), experts, /*sums_slots=*/false);
  const Value mixed =
      RoutedProduct(Log(Abs(hidden)), matrices("down"), experts, /*sums_slots=*/true);
  EXPECT_THAT(LiveRowsOf(Loss(mixed)), ElementsAre(4, 4, 4));
}

TEST_F(LivenessTest, ShiftedLogitsMoveTheirMask) {
  const Value losses =
      CrossEntropyLosses(Slice(Project(x_), 1, 0, kLength - 2), Slice(labels_, 1, 2, kLength));
  EXPECT_THAT(LiveRowsOf(SumAll(losses)), ElementsAre(3));
}

TEST_F(LivenessTest, PoolingByAMaskSkipsPaddingInAnyOrderOfDimensions) {
  const Value hidden = SwapAxes(Project(SwapAxes(x_, 0, 1)), 0, 1);
  const Value pooled =
      Sum(hidden * Reshape(Cast(mask_, DType::kFloat32), {kRows, kLength, 1}), {1});
  EXPECT_THAT(LiveRowsOf(SumAll(Tanh(Project(pooled)))), ElementsAre(8, kAll));
}

TEST_F(LivenessTest, SkippedRowsNeverBecomeNan) {
  const Value plain = Linear(x_, graph_.Weight("plain", {kWidth, kWidth}, {}));
  const Value unit = plain / Sqrt(Sum(plain * plain, {-1})) + Log(Abs(plain));
  EXPECT_THAT(LiveRowsOf(Loss(unit * graph_.Weight("scale", {kWidth}, {}))), ElementsAre(4));
}

TEST_F(LivenessTest, WhatMixesTokensOrMakesIndicesNeedsThemAll) {
  const auto mixed = [&](const std::function<Value(Value)>& mix) { return mix(Project(x_)); };
  Value sum = mixed([](Value x) { return x - Mean(x, {1}); });
  sum = sum + mixed([](Value x) { return CumSum(x, 1, /*reverse=*/true); });
  sum = sum + mixed([](Value x) { return Concat({Slice(x, 0, 1, 2), Slice(x, 0, 0, 1)}, 0); });
  sum = sum + mixed([](Value x) { return x * Cast(Cast(x, DType::kInt64), DType::kFloat32); });
  sum = sum + mixed([&](Value x) { return RmsNorm(x, graph_.Weight("scale", {kWidth}, {}), 0); });
  sum = sum + mixed([](Value x) {
          return Softmax(Select(Equal(x, ScalarLike(x, 0)), ScalarLike(x, -INFINITY), x));
        });
  EXPECT_THAT(LiveRowsOf(Loss(sum)), Each(kAll));
}

TEST_F(LivenessTest, AMetricKeepsTheRowsThatItReads) {
  const Value logits = Project(x_);
  const Value loss = Loss(logits);
  graph_.Output("first", loss);
  graph_.Output("mean logit", SumAll(logits));
  EXPECT_THAT(LiveRowsOf(loss), ElementsAre(kAll));
}

TEST_F(LivenessTest, TheInputsOfTheMasksShowARowsWork) {
  graph_.Output("loss", Loss(Attend(x_, {.mask = KeyMask()})));
  const Module forward = SkipDeadRows(PrepareAttention(Prune(ModuleOf(graph_)), {}), kRows);
  const Module split = FreeOrderOfRows(SplitBatch(forward, kRows).value(), kRows);
  std::vector<bool> shows;
  for (const InputEntry& input : split.tables().inputs)
    shows.push_back(input.description.shows_work());
  EXPECT_THAT(shows, ElementsAre(false, true, true));
}

}  // namespace
}  // namespace pipeshard
