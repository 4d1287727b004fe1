// Kernels with operands and results that are stored as bfloat16.
#include <cmath>
#include <cstring>

#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/runtime/cpu/kernels/harness.h"
#include "tests/runtime/cpu/kernels/rounded_weights.h"

namespace pipeshard {
namespace {

// Half the distance between neighbours, as a share of the value.
constexpr double kRoundingError = 0x1p-8;

class BFloat16Test : public KernelTest {
 protected:
  // Runs the op that made `value` with all its floats in bfloat16, and with each one alone. Results
  // from `first_sum` on stay float32.
  void ExpectEachMixMatches(Value value, Arrangement arrangement = Arrangement::kDense,
                            size_t first_sum = 3) {
    const Node& node = KernelNodeOf(value);
    const size_t tensors = node.operands.size() + std::min(first_sum, node.results.size());
    ExpectMixMatches(value, arrangement, (1U << tensors) - 1);
    ExpectMixMatches(value, arrangement, (1U << node.operands.size()) - 1);
    for (size_t i = 0; i < tensors; ++i) ExpectMixMatches(value, arrangement, 1U << i);
  }

  // `narrow` has a bit for each operand, and then for each result. The reference reads the same
  // rounded operands, so a result may be off by one rounding, and a float32 one by none.
  void ExpectMixMatches(Value value, Arrangement arrangement, unsigned narrow) {
    const Node& node = KernelNodeOf(value);
    SCOPED_TRACE(absl::StrCat(node.op->ToString(), " with the bits ", narrow));
    const auto store = [&](TensorType& type) {
      if (narrow % 2 == 1 && IsFloat(type.dtype)) type.dtype = DType::kBFloat16;
      narrow /= 2;
    };
    std::vector<Array> operands = ReferenceOperands(node);
    Operands pointers;
    for (Array& operand : operands) {
      store(operand.type);
      RoundToType(operand);
      pointers.push_back(&operand);
    }
    std::vector<TensorType> types = Module::Of(value).TypesOf(node).results;
    std::ranges::for_each(types, store);
    std::vector<Array> expected(types.begin(), types.end());
    ASSERT_OK(node.op->Evaluate(pointers, expected));
    const bool accumulates = node.op->CanAccumulate() && types[0].dtype == DType::kFloat32;
    ASSERT_OK_AND_ASSIGN(std::vector<Array> results,
                         LowerAndRun(*node.op, operands, types, {arrangement, accumulates}));
    if (attention_scale_ && IsOnGpu()) {
      Excuse(SizesOfRoundedTerms(*node.op, *attention_scale_, operands, types), expected, results);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      for (double& element : expected[i].values) element *= accumulates ? 2 : 1;
      const double tolerance = types[i].dtype == DType::kBFloat16 ? kRoundingError : 0;
      EXPECT_TRUE(IsClose(results[i], expected[i], tolerance, Float32Error(expected[i])))
          << "result " << i;
    }
  }

  // Moves each result toward what is expected, by one rounding of its `sizes` at most.
  static void Excuse(const std::vector<Array>& sizes, const std::vector<Array>& expected,
                     std::vector<Array>& results) {
    for (size_t i = 0; i < results.size(); ++i) {
      for (int64_t at = 0; at < results[i].size(); ++at) {
        const double bound = kRoundingError * sizes[i][at];
        results[i][at] -= std::clamp(results[i][at] - expected[i][at], -bound, bound);
      }
    }
  }

  std::optional<double> attention_scale_;  // Set by a test of attention.
};

PIPESHARD_ON_EACH_TARGET(BFloat16Test);

// Around ties, overflow, denormals and NaNs whose upper half alone would be infinity. Rows of 3
// elements take the scalar path.
TEST_P(BFloat16Test, StoresRoundToNearestEven) {
  std::vector<uint32_t> patterns;
  for (const uint32_t upper : {0x0000, 0x0001, 0x3f80, 0x3f81, 0x3fff, 0x7f7f, 0x7f80, 0x7fff}) {
    for (const uint32_t lower : {0x0000, 0x0001, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      patterns.insert(patterns.end(), {upper << 16 | lower, (upper | 0x8000) << 16 | lower});
    }
  }
  Tensor exact({DType::kFloat32, {std::ssize(patterns)}});
  std::memcpy(exact.bytes().data(), patterns.data(), exact.bytes().size());

  Tensor expected({DType::kBFloat16, exact.shape()});
  for (size_t i = 0; i < patterns.size(); ++i) {
    const uint32_t lower = patterns[i] & 0xffff;
    const uint32_t upper = patterns[i] >> 16;
    const bool goes_up = lower > 0x8000 || (lower == 0x8000 && upper % 2 == 1);
    const bool is_nan = (patterns[i] & 0x7fffffff) > 0x7f800000;
    expected.elements<uint16_t>()[i] = is_nan ? 0x7fc0 : upper + (goes_up ? 1 : 0);
  }
  for (const int64_t columns : {3, 48}) {
    const Shape shape = {std::ssize(patterns) / columns, columns};
    Memory memory;
    const Strided input = memory.Allocate({DType::kFloat32, shape});
    std::ranges::copy(exact.bytes(), memory.data(input));
    const Strided output = memory.Allocate({DType::kBFloat16, shape}, Arrangement::kGaps);
    proto::Kernel copy;
    copy.mutable_elementwise()->add_results(0);
    ASSERT_OK(memory.Run(copy, {input}, {output}));
    EXPECT_TRUE(IsClose(memory.Read(output), Array(expected), 0, 0));
  }
}

TEST_P(BFloat16Test, StepsOfAProgramDoNotRound) {
  Memory memory;
  Array one(TensorType{DType::kBFloat16, {1}});
  one[0] = 1;
  const Strided result = memory.Allocate({DType::kFloat32, {20}});
  proto::Kernel kernel;
  proto::Elementwise& program = *kernel.mutable_elementwise();
  program.add_steps()->set_constant(0x1p-20);
  proto::Elementwise::Step& sum = *program.add_steps();
  sum.set_function(proto::FN_ADD);
  sum.set_type(proto::BFLOAT16);
  for (const int operand : {0, 1}) sum.add_operands(operand);
  program.add_results(2);
  ASSERT_OK(memory.Run(kernel, {memory.Place(one).BroadcastTo(result.shape)}, {result}));
  EXPECT_EQ(memory.Read(result).values, std::vector(20, 1 + 0x1p-20));
}

TEST_P(BFloat16Test, Concatenation) {
  for (const Arrangement arrangement : kArrangements) {
    ExpectEachMixMatches(Concat({Normal({18, 35}), Normal({18, 2})}, 1), arrangement);
  }
}

TEST_P(BFloat16Test, Products) {
  for (const Shape& size :
       std::vector<Shape>{{1, 1, 1}, {1, 37, 5}, {37, 1, 5}, {19, 21, 17}, {3, 4, 0}}) {
    const auto [m, n, k] = std::tuple(size[0], size[1], size[2]);
    for (const Value a : {Normal({m, k}), SwapAxes(Normal({k, m}), 0, 1)}) {
      for (const Value b : {Normal({k, n}), SwapAxes(Normal({n, k}), 0, 1)}) {
        ExpectEachMixMatches(MatMul(a, b), Arrangement::kGaps);
      }
    }
  }
  ExpectEachMixMatches(MatMul(Normal({2, 1, 5, 7}), Normal({1, 3, 7, 4})));
}

TEST_P(BFloat16Test, Convolutions) {
  for (const int64_t groups : {1, 3}) {
    const Value image =
        Convolution(Normal({2, 3, 6, 9}), Normal({6, 3 / groups, 3, 2}),
                    {{.pads_before = {1, 0}, .pads_after = {1, groups / 2}}, groups});
    const Value result = Module::Of(image).Handle(KernelNodeOf(image).results[0]);
    for (const Value value : {result, GradientOf(result, 0), GradientOf(result, 1)}) {
      ExpectEachMixMatches(value);
    }
  }
}

TEST_P(BFloat16Test, ProductsOfSeveralBlocks) {
  ExpectEachMixMatches(MatMul(Normal({kMatMulBlockRows + 3, 2}), Normal({2, 3})));
  ExpectEachMixMatches(MatMul(Normal({3, 2}), Normal({2, kMatMulBlockColumns + 17})));
  ExpectEachMixMatches(
      Linear(Normal({3, 2 * kMatMulPanelRows + 1}), Normal({2, 2 * kMatMulPanelRows + 1})));
}

TEST_P(BFloat16Test, ReductionsAndRunningSums) {
  for (const Shape& shape : std::vector<Shape>{{2, kStagingBlock + 9, 1},
                                               {2, 40, 19},
                                               {1, 700, 24},
                                               {1, 3, kStagingBlock + 9},
                                               {2, 0, 5}}) {
    const Value x = Normal(shape, -3);
    for (const auto kind :
         {proto::Reduce::SUM, proto::Reduce::SUM_OF_SQUARES, proto::Reduce::MAX}) {
      ExpectEachMixMatches(Reduce(x, kind, {1}));
    }
    ExpectEachMixMatches(CumSum(x, 1, /*reverse=*/true));
  }
}

TEST_P(BFloat16Test, KernelsOverRows) {
  for (const int64_t width : {int64_t{7}, int64_t{33}, int64_t{40}, kStagingBlock + 9}) {
    const Value x = Normal({3, width});
    const Value labels = Given({DType::kInt64, {3}}, {6, kIgnoredLabel, 0});
    const Value normalized = LayerNorm(x, Normal({width}), Normal({width}));
    const Value losses = CrossEntropyLosses(x, labels);
    for (const Value y : {normalized, Softmax(x), losses}) {
      ExpectEachMixMatches(y);
      ExpectEachMixMatches(GradientOf(y, 0));
    }
    ExpectEachMixMatches(GradientOf(normalized, 1));
    ExpectEachMixMatches(OperandOf(losses, 2));
  }
}

TEST_P(BFloat16Test, Lookups) {
  for (const int64_t width : {1, 19, 24}) {
    const Value rows = GatherRows(Normal({2, 5, width}), Integers({2, 11}, -5, 4), true);
    ExpectEachMixMatches(rows);
    ExpectEachMixMatches(GradientOf(rows, 0), Arrangement::kDense, /*first_sum=*/0);
  }
}

TEST_P(BFloat16Test, AttentionAndItsGradient) {
  attention_scale_ = 1 / std::sqrt(17);
  const Value y = Attention(Normal({1, 2, 35, 17}), Normal({1, 1, 18, 17}), Normal({1, 1, 18, 16}),
                            {.causal = true, .mask = Normal({1, 1, 35, 18})});
  for (const Value value : {y, GradientOf(y, 0)}) {
    ExpectEachMixMatches(value);
    ExpectMixMatches(value, Arrangement::kTransposed, 0xff);
  }
}

TEST_P(BFloat16Test, AttentionOverSeveralOfAGpusBlocks) {
  attention_scale_ = 0.25;
  constexpr int64_t kLength = kCudaAttentionQueries + 24;
  const Value y = Attention(Normal({1, 2, kLength, 16}), Normal({1, 1, kLength, 16}),
                            Normal({1, 1, kLength, 8}), {.causal = true});
  ExpectMixMatches(y, Arrangement::kDense, 0xff);
  ExpectMixMatches(GradientOf(y, 0), Arrangement::kDense, 0xff);
}

}  // namespace
}  // namespace pipeshard
