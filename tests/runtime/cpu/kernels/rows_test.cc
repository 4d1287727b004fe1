// The kernels that work along rows: reductions, norms, softmax, cross-entropy and lookups.
#include <cmath>

#include "pipeshard/plan/backends/cuda_row_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(RowsTest);

constexpr int64_t kWidths[] = {2, 7, 16, 33, 100, 2100};
constexpr proto::Reduce::Kind kReductions[] = {proto::Reduce::SUM, proto::Reduce::SUM_OF_SQUARES,
                                               proto::Reduce::MAX};

TEST_P(RowsTest, Reductions) {
  const std::vector<Shape> shapes = {{3, 5, 1}, {2, 1111, 1}, {2, 70, 19},  {1, 3, 2100},
                                     {2, 0, 1}, {2, 0, 5},    {2, 5000, 1}, {0, 4, 3}};
  for (const Shape& shape : shapes) {
    for (const auto kind : kReductions) {
      ExpectMatches(Reduce(Normal(shape, -3), kind, {1}));
    }
  }
}

TEST_P(RowsTest, ReductionsKeepNanAndInfinity) {
  const Value x = Given({DType::kFloat32, {3, 3}}, {NAN, 1, 2, 3, INFINITY, 4, 5, 6, -INFINITY});
  for (const auto kind : kReductions) {
    for (const int axis : {0, 1}) ExpectMatches(Reduce(x, kind, {axis}));
  }
}

// A float that adds these terms one by one is off by more than 1e-4.
TEST_P(RowsTest, LongSumsStayAccurate) {
  const auto tenths = [&](const Shape& shape) {
    return Given({DType::kFloat32, shape}, std::vector<double>(NumElements(shape), 0.1));
  };
  ExpectMatches(SumOfSquares(tenths({200'000})));
  ExpectMatches(Sum(tenths({50'000, 2}), {0}));
  ExpectMatches(CumSum(tenths({50'000}), 0, /*reverse=*/false));
}

TEST_P(RowsTest, RunningSums) {
  for (const Shape& shape : std::vector<Shape>{{2, 9, 1}, {2, 3, 300}, {2, 0, 3}}) {
    for (const bool reverse : {false, true}) {
      ExpectMatches(CumSum(Normal(shape), 1, reverse));
      ExpectMatches(CumSum(Integers(shape, -9, 9), 1, reverse));
    }
  }
}

TEST_P(RowsTest, NormsAndTheirGradients) {
  for (const int64_t width : kWidths) {
    for (const int64_t rows : {0, width < 100 ? 37 : 3}) {
      const Value x = Normal({rows, width});
      const Value scale = Normal({width});
      for (const Value y : {LayerNorm(x, scale, Normal({width}), 0.1), LayerNorm(x, scale, {}, 0.1),
                            RmsNorm(x, scale)}) {
        ExpectMatches(y);
        ExpectMatches(GradientOf(y, 0));
        ExpectMatches(GradientOf(y, 1));
      }
    }
  }
}

TEST_P(RowsTest, LayerNormKeepsTheVarianceBesideALargeMean) {
  const Value y = LayerNorm(Normal({2, 100}, 1000), Normal({100}));
  ASSERT_OK_AND_ASSIGN(const std::vector<Array> results, RunOp(y));
  EXPECT_TRUE(IsClose(results[0], Reference(y), 0, 2e-3));
}

TEST_P(RowsTest, SoftmaxAndItsGradient) {
  for (const int64_t width : kWidths) {
    const Value y = Softmax(Normal({5, width}, 500, 2));
    ExpectMatches(y);
    ExpectMatches(GradientOf(y, 0));
  }
  ExpectMatches(Softmax(
      Given({DType::kFloat32, {4, 2}}, {-INFINITY, 1, -INFINITY, -INFINITY, 1, NAN, -3e38, 3e38})));
}

TEST_P(RowsTest, CrossEntropyAndItsGradient) {
  for (const int64_t classes : kWidths) {
    const Value labels =
        Given({DType::kInt64, {4}}, {0, kIgnoredLabel, static_cast<double>(classes - 1), 1});
    const Value losses = CrossEntropyLosses(Normal({4, classes}, 0, 3), labels);
    ExpectMatches(OperandOf(losses, 2));
    ExpectMatches(losses);
    ExpectMatches(GradientOf(losses, 0));
  }
}

TEST_P(RowsTest, LogSumExpKeepsNanAndInfinity) {
  Memory memory;
  const Strided logits =
      memory.Place(Reference(Given({DType::kFloat32, {5, 2}}, {-INFINITY, 1, -INFINITY, -INFINITY,
                                                               1, NAN, INFINITY, 0, 0x1p127, 0})));
  const Strided result = memory.Allocate({DType::kFloat32, {5}});
  proto::Kernel kernel;
  kernel.mutable_log_sum_exp();
  ASSERT_OK(memory.Run(kernel, {logits}, {result}));
  const Value expected = Given({DType::kFloat32, {5}}, {1, -INFINITY, NAN, INFINITY, 0x1p127});
  EXPECT_TRUE(IsClose(memory.Read(result), Reference(expected), 0, 0));
}

TEST_P(RowsTest, RefusesALabelOutOfRange) {
  for (const int label : {-1, 5}) {
    const Value labels = Given({DType::kInt64, {2}}, {0, static_cast<double>(label)});
    EXPECT_TRUE(IsRefused(RunOp(CrossEntropyLosses(Normal({2, 5}), labels)),
                          absl::StrCat("'tested': label ", label, " is out of range for 5")));
  }
}

TEST_P(RowsTest, GatherAndScatterAdd) {
  for (const int64_t width : {1, 19}) {
    for (const auto& [tables, lists] : {std::pair(1, 1), {1, 3}, {3, 1}, {3, 3}}) {
      for (const int64_t count : {0, 11}) {
        const Value indices = Integers({lists, count}, -5, 4);
        const Value rows = GatherRows(Normal({tables, 5, width}), indices, /*wrap_negative=*/true);
        ExpectMatches(rows);
        ExpectMatches(GradientOf(rows, 0));
        ExpectMatches(GatherRows(Integers({tables, 5, width}, -9, 9), indices, true));
        ExpectMatches(
            GatherRows(Cast(Integers({tables, 5, width}, 0, 1), DType::kBool), indices, true));
      }
    }
  }
}

TEST_P(RowsTest, RefusesAnIndexOutOfRange) {
  for (const auto& [index, wrap] : {std::pair(5, true), {-6, true}, {-1, false}}) {
    const Value indices = Given({DType::kInt64, {1, 2}}, {0, static_cast<double>(index)});
    const Value rows = GatherRows(Normal({1, 5, 3}), indices, wrap);
    const std::string message = absl::StrCat("'tested': index ", index, " is out of range for 5");
    EXPECT_TRUE(IsRefused(RunOp(rows), message));
    EXPECT_TRUE(IsRefused(RunOp(GradientOf(rows, 0)), message));
  }
}

// Wide accesses need every operand aligned, so each in turn is not.
TEST_P(RowsTest, AnyOneOperandMayBeAlignedOnlyToItsElement) {
  const Value x = Normal({5, 40});
  const Value normalized = LayerNorm(x, Normal({40}), Normal({40}));
  const Value losses = CrossEntropyLosses(x, Integers({5}, 0, 39));
  const Value rows = GatherRows(Normal({1, 5, 40}), Integers({1, 7}, 0, 4), false);
  for (const Value value :
       {Sum(x, {0}), Sum(x, {1}), normalized, GradientOf(normalized, 0), GradientOf(normalized, 1),
        Softmax(x), GradientOf(Softmax(x), 0), OperandOf(losses, 2), GradientOf(losses, 0), rows,
        GradientOf(rows, 0)}) {
    const Node& node = KernelNodeOf(value);
    const Array expected = Reference(Module::Of(value).Handle(node.results[0]));
    for (int i = 0; i < std::ssize(node.operands) + std::ssize(node.results); ++i) {
      ASSERT_OK_AND_ASSIGN(const std::vector<Array> results,
                           LowerAndRun(*node.op, ReferenceOperands(node),
                                       Module::Of(value).TypesOf(node).results, {.shifted = i}));
      EXPECT_TRUE(IsClose(results[0], expected, 0, Float32Error(expected)))
          << node.op->ToString() << " with tensor " << i << " shifted";
    }
  }
}

TEST_P(RowsTest, SoftmaxOfAMaskedRowThatFallsOrRises) {
  for (const double slope : {-1, 1}) {
    std::vector<double> logits(1003, -INFINITY);
    for (int i = 500; i < 900; ++i) logits[i] = slope * i - 2000;
    ExpectMatches(Softmax(Given({DType::kFloat32, {1, 1003}}, logits)));
  }
}

// Sizes at which a GPU works in several passes, or a block takes more than one share.
class ManyRowsTest : public KernelTest {};
INSTANTIATE_TEST_SUITE_P(On, ManyRowsTest, ::testing::Values(KernelTest::kCudaTarget),
                         KernelTest::TargetName);

TEST_P(ManyRowsTest, ReductionsInPieces) {
  for (const Shape& shape :
       std::vector<Shape>{{1, 300'001, 1}, {3, 17'001, 1}, {2, 701, 72}, {1, 1301, 19}}) {
    ASSERT_GT(CudaReductionPieces(shape[0], shape[1], shape[2]), 1);
    const Value x = Normal(shape, -6);
    for (const auto kind : kReductions) ExpectMatches(Reduce(x, kind, {1}));
    ASSERT_OK_AND_ASSIGN(const auto results, RunOp(Reduce(x, proto::Reduce::MAX_ABS, {1})));
    EXPECT_EQ(results[0].values, Reference(Reduce(x, proto::Reduce::MAX_ABS, {1})).values);
  }
  for (const int64_t width : {1, 19, 72}) {
    const int64_t rows = 40'000 / width;
    ASSERT_GT(CudaReductionPieces(1, rows, width), 1);
    ExpectMatches(GradientOf(RmsNorm(Normal({rows, width}), Normal({width})), 1));
  }
}

TEST_P(ManyRowsTest, MoreSharesThanBlocks) {
  ExpectMatches(Softmax(Normal({16'390, 2})));
  ExpectMatches(Reduce(Normal({16'390, 33}), proto::Reduce::MAX, {1}));
  ExpectMatches(CumSum(Normal({16'390, 33}), 1, /*reverse=*/false));
  ExpectMatches(Reduce(Normal({2, 524'301}), proto::Reduce::MAX, {0}));
  ExpectMatches(GatherRows(Normal({1, 5, 1001}), Integers({1, 530}, 0, 4), false));
}

TEST_P(ManyRowsTest, RunningSumsOfSeveralTiles) {
  for (const bool reverse : {false, true}) {
    ExpectMatches(CumSum(Normal({3, 1301}), 1, reverse));
    ExpectMatches(CumSum(Integers({3, 1301}, -9, 9), 1, reverse));
  }
}

// With few entries, whole runs of rows have the same one. With many, the sort takes two passes.
TEST_P(ManyRowsTest, ScatterAddOfCommonAndRareEntries) {
  for (const int64_t width : {3, 16}) {
    for (const int64_t entries : {1, 3, 128, 300}) {
      const Value indices = Integers({2, 5 * kCudaScatterRun + 1}, -entries, entries - 1);
      for (const int64_t tables : {1, 2}) {
        ExpectMatches(GradientOf(GatherRows(Normal({tables, entries, width}), indices, true), 0));
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
