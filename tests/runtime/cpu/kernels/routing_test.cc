#include <cmath>

#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(RoutingTest);

TEST_P(RoutingTest, TheLowestIndexWinsATieAndNanIsLargest) {
  const Value x = Given({DType::kFloat32, {1, 7}}, {2, NAN, -0.0, 2, 0, INFINITY, NAN});
  ASSERT_OK_AND_ASSIGN(const auto down, RunOp(SortedPlaces(x, 1, 7, /*descending=*/true)));
  EXPECT_THAT(down[0].values, testing::ElementsAre(1, 6, 5, 0, 3, 2, 4));
  ASSERT_OK_AND_ASSIGN(const auto up, RunOp(SortedPlaces(x, 1, 3, /*descending=*/false)));
  EXPECT_THAT(up[0].values, testing::ElementsAre(2, 4, 0));
  for (const int64_t count : {1, 8, 130}) {
    ExpectMatches(SortedPlaces(Integers({3, 130}, -9, 9), 1, count, count == 8));
    ExpectMatches(SortedPlaces(Normal({3, 130}), 1, count, count != 8));
  }
}

// In the second, most experts get nothing, and one more rows than a CPU copies at a time.
TEST_P(RoutingTest, ProductsMatchForAnyRouting) {
  struct RoutedSizes {
    int64_t tokens, k, experts, first, last, m, n;
  };
  for (const auto& [t, k, e, first, last, m, n] : std::vector<RoutedSizes>{
           {50, 3, 2, 0, 1, 70, 67}, {400, 2, 5, 3, 3, 3, 2}, {9, 1, 7, 0, 6, 1, 17}}) {
    for (const bool sums : {false, true}) {
      const Value matrices = sums ? SwapAxes(Normal({e, n, m}), 1, 2) : Normal({e, m, n});
      const Value y = RoutedProduct(Normal({t, sums ? k : 1, m}), matrices,
                                    Integers({t, k}, first, last), sums);
      ExpectMatches(y);
      ExpectMatches(GradientOf(y, 0));
      ExpectMatches(GradientOf(y, 1));
    }
  }
}

TEST_P(RoutingTest, ASlotWithoutAnExpertGivesZeros) {
  constexpr double kNone = kNoExpert;
  for (const bool sums : {false, true}) {
    const Value experts = Given({DType::kInt64, {4, 2}}, {1, 0, kNone, kNone, kNone, 2, 0, 2});
    const Value y = RoutedProduct(Normal({4, sums ? 2 : 1, 5}), Normal({3, 5, 7}), experts, sums);
    ASSERT_OK_AND_ASSIGN(const auto results, RunOp(y));
    EXPECT_EQ(std::ranges::count(results[0].values, 0), sums ? 7 : 21);
    for (const Value value : {y, GradientOf(y, 0), GradientOf(y, 1)}) ExpectMatches(value);
  }
}

// Small whole numbers, whose products bfloat16 holds exactly.
TEST_P(RoutingTest, ProductsTakeBFloat16) {
  const auto small = [&](const Shape& shape) {
    return Cast(Integers(shape, -1, 1), DType::kFloat32);
  };
  // The later two have aligned rows, more than a GPU's tile each way, and an expert without a
  // token.
  std::vector<Value> values;
  for (const Value y :
       {RoutedProduct(small({70, 2, 35}), small({3, 35, 66}), Integers({70, 2}, 0, 2), true),
        RoutedProduct(small({150, 1, 40}), small({3, 40, 136}), Integers({150, 2}, 1, 2), false),
        RoutedProduct(small({20, 2, 136}), SwapAxes(small({2, 8, 136}), 1, 2),
                      Integers({20, 2}, 0, 1), true)}) {
    values.insert(values.end(), {y, GradientOf(y, 0), GradientOf(y, 1)});
  }
  for (const Value value : values) {
    const Node& node = KernelNodeOf(value);
    std::vector<Array> operands = ReferenceOperands(node);
    for (int i = 0; i < 2; ++i) {
      for (double& element : operands[i].values)
        element = std::clamp(std::round(element), -1.0, 1.0);
      operands[i].type.dtype = DType::kBFloat16;
    }
    std::vector expected = {Array(value.type())};
    ASSERT_OK(node.op->Evaluate({operands.data(), &operands[1], &operands[2]}, expected));
    const TensorType type = {node.op->CanAccumulate() ? DType::kFloat32 : DType::kBFloat16,
                             value.shape()};
    ASSERT_OK_AND_ASSIGN(const auto results, LowerAndRun(*node.op, operands, {type}, {}));
    EXPECT_EQ(results[0].values, expected[0].values) << node.op->ToString();
  }
}

// Ranks have the tokens {0, 1}, {2, 3} and {4} of each row, and the experts {0, 1}, {2} and {3}.
TEST_P(RoutingTest, ListsTheTokensThatRanksNeed) {
  Memory memory;
  const Strided choices =
      memory.Place(Reference(Given({DType::kInt64, {2, 5, 1, 2}},
                                   {0, 1, 2, 3, 0, 2, 3, 3, 2, 1, 2, 2, 0, 0, 1, 0, 3, 2, 3, 0})));
  const std::vector lists = {memory.Allocate({DType::kInt64, {2, 2, 1, 2}}),
                             memory.Allocate({DType::kInt64, {2, 5, 1}}),
                             memory.Allocate({DType::kInt64, {2, 3}})};
  proto::Kernel kernel;
  kernel.mutable_list_tokens()->set_experts(4);
  kernel.mutable_list_tokens()->mutable_tokens()->set_axes(1);
  kernel.mutable_list_tokens()->mutable_tokens()->set_size(5);
  ASSERT_OK(memory.Run(kernel, {choices}, lists, 0, {{3}, 1}));
  EXPECT_THAT(memory.Read(lists[0]).values, testing::ElementsAre(0, 2, 0, 3, 1, 3, -1, -1));
  EXPECT_THAT(memory.Read(lists[1]).values,
              testing::ElementsAre(1, 5, 2, 8, 4, -1, -1, -1, -1, -1));
  EXPECT_THAT(memory.Read(lists[2]).values, testing::ElementsAre(2, 2, 2, 2, 2, 1));
}

TEST_P(RoutingTest, AnExpertThatDoesNotExistIsAnError) {
  const Value y = RoutedProduct(Normal({2, 1, 3}), Normal({4, 3, 2}),
                                Given({DType::kInt64, {2, 1}}, {1, 4}), /*sums_slots=*/false);
  EXPECT_TRUE(IsRefused(RunOp(y), "index 4 is out of range for 4"));
}

}  // namespace
}  // namespace pipeshard
