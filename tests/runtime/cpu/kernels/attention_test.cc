#include <cmath>
#include <limits>

#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(AttentionTest);

struct Sizes {
  int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
};

TEST_P(AttentionTest, MatchesTheReferenceForOddSizes) {
  const std::vector<Sizes> cases = {
      {1, 1, 1, 2, 2, 1, 1},   {2, 4, 2, 5, 9, 3, 7},     {1, 2, 1, 70, 35, 4, 3},
      {1, 1, 1, 33, 75, 5, 2}, {1, 1, 1, 35, 35, 33, 40},
  };
  for (const auto& [b, h, g, s, t, d, e] : cases) {
    for (const bool causal : {false, true}) {
      const Value y = Attention(Normal({b, h, s, d}), Normal({b, g, t, d}), Normal({b, g, t, e}),
                                {.causal = causal});
      ExpectMatches(y);
      ExpectMatches(GradientOf(y, 0));
    }
  }
}

TEST_P(AttentionTest, TakesAnyStrides) {
  const Value y = Attention(Normal({2, 2, 18, 17}), Normal({2, 1, 17, 17}), Normal({2, 1, 17, 16}),
                            {.scale = -0.2, .mask = Normal({2, 2, 18, 17})});
  for (const Arrangement arrangement : kArrangements) {
    ExpectMatches(y, arrangement);
    ExpectMatches(GradientOf(y, 0), arrangement);
  }
}

TEST_P(AttentionTest, SumsTheGradientOfABroadcastBias) {
  for (const Shape& shape : std::vector<Shape>{{1, 1, 35, 20}, {2, 1, 1, 20}, {1, 2, 35, 20}}) {
    const Value y = Attention(Normal({2, 2, 35, 3}), Normal({2, 2, 20, 3}), Normal({2, 2, 20, 3}),
                              {.causal = true, .mask = Normal(shape)});
    ExpectMatches(y);
    ExpectMatches(GradientOf(y, 3));
  }
}

TEST_P(AttentionTest, TakesSeveralOfAGpusBlocksOfQueries) {
  constexpr int64_t kQueries = kCudaAttentionQueries + 19;
  for (const auto& [keys, causal] :
       {std::pair(kQueries + 14, true), std::pair(kQueries - 9, true), {int64_t{9}, false}}) {
    const Value y = Attention(
        Normal({1, 4, kQueries, 3}), Normal({1, 2, keys, 3}), Normal({1, 2, keys, 8}),
        {.causal = causal, .mask = Normal({1, causal ? 1 : 4, causal ? kQueries : 1, keys})});
    ExpectMatches(y);
    ExpectMatches(GradientOf(y, 0));
  }
}

// The first block ends inside the second example.
TEST_P(AttentionTest, TakesSeveralOfAGpusBlocksOfHeads) {
  constexpr int64_t kHeads = kCudaMostBatches / 3 + 1;
  const Value y = Attention(Normal({3, kHeads, 1, 1}), Normal({3, kHeads, 2, 1}),
                            Normal({3, kHeads, 2, 1}), {.mask = Normal({3, kHeads, 1, 2})});
  ExpectMatches(GradientOf(y, 0));
}

// The third query sees no key if the mask is infinite, and all keys alike if it is finite.
TEST_P(AttentionTest, TakesMasksOfInfinityOrTheLowestFloat) {
  for (const double hidden : {-INFINITY, std::numeric_limits<float>::lowest()}) {
    const Value mask = Given({DType::kFloat32, {3, 2}}, {0, 0, hidden, 0, hidden, hidden});
    const Value y =
        Attention(Normal({1, 1, 3, 4}), Normal({1, 1, 2, 4}), Normal({1, 1, 2, 4}), {.mask = mask});
    ExpectMatches(y);
    ExpectMatches(GradientOf(y, 0));
  }
}

TEST_P(AttentionTest, KeepsANanToItsOwnQuery) {
  const Value queries = Given({DType::kFloat32, {1, 1, 3, 1}}, {1, NAN, 2});
  ExpectMatches(Attention(queries, Normal({1, 1, 4, 1}), Normal({1, 1, 4, 2})));
}

TEST_P(AttentionTest, GivesZerosWithoutKeys) {
  Memory memory;
  const Strided q = memory.Place(Reference(Normal({1, 2, 3, 4})));
  const Strided none = memory.Allocate({DType::kFloat32, {1, 1, 0, 4}});
  const Strided y = memory.Allocate({DType::kFloat32, q.shape});
  proto::Kernel kernel;
  kernel.mutable_attention()->set_scale(1);
  ASSERT_OK(memory.Run(kernel, {q, none, none}, {y}));
  EXPECT_EQ(memory.Read(y).values, std::vector<double>(24));
}

TEST_P(AttentionTest, GivesZeroGradientsWithoutQueries) {
  Memory memory;
  const Strided none = memory.Allocate({DType::kFloat32, {1, 2, 0, 4}});
  const Strided k = memory.Place(Reference(Normal({1, 1, 3, 4})));
  const Strided dk = memory.Allocate({DType::kFloat32, k.shape});
  const Strided dv = memory.Allocate({DType::kFloat32, k.shape});
  proto::Kernel kernel;
  kernel.mutable_attention_gradient()->set_scale(1);
  ASSERT_OK(memory.Run(kernel, {none, none, k, k}, {none, dk, dv}));
  EXPECT_EQ(memory.Read(dk).values, std::vector<double>(12));
  EXPECT_EQ(memory.Read(dv).values, std::vector<double>(12));
}

}  // namespace
}  // namespace pipeshard
