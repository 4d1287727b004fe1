#include "pipeshard/plan/scratch.h"
#include "tests/runtime/cpu/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(MatMulTest);

TEST_P(MatMulTest, MatchesTheReferenceForEachOrderOfOperands) {
  const std::vector<Shape> sizes = {{1, 1, 1},    {1, 37, 5},  {37, 1, 5},
                                    {9, 7, 1},    {8, 32, 16}, {15, 70, 33},
                                    {67, 35, 40}, {130, 3, 5}, {3, 130, 1}};
  for (const Shape& size : sizes) {
    const auto [m, n, k] = std::tuple(size[0], size[1], size[2]);
    for (const Value a : {Normal({m, k}), SwapAxes(Normal({k, m}), 0, 1)}) {
      for (const Value b : {Normal({k, n}), SwapAxes(Normal({n, k}), 0, 1)}) {
        ExpectMatches(MatMul(a, b));
        ExpectMatches(MatMul(a, b), Arrangement::kGaps);
      }
    }
  }
}

TEST_P(MatMulTest, CopiesAwkwardOperandsInPanels) {
  ExpectMatches(Linear(Normal({33, 5}), Normal({kMatMulPanelColumns + 17, 5})));
  ExpectMatches(Linear(Normal({32, kMatMulPanelRows + 1}), Normal({3, kMatMulPanelRows + 1})));
  ExpectMatches(MatMul(Normal({32, 5}), Normal({5, 256})));
}

TEST_P(MatMulTest, BroadcastsBatches) {
  for (const Arrangement arrangement : kArrangements) {
    ExpectMatches(MatMul(Normal({2, 1, 5, 7}), Normal({1, 3, 7, 4})), arrangement);
    ExpectMatches(MatMul(Normal({3, 5, 7}), Normal({3, 7, 4})), arrangement);
  }
}

TEST_P(MatMulTest, TakesEmptyOperands) {
  ExpectMatches(MatMul(Normal({3, 0}), Normal({0, 4})));
  ExpectMatches(MatMul(Normal({0, 3}), Normal({3, 4})));
  ExpectMatches(MatMul(Normal({0, 2, 3}), Normal({0, 3, 4})));
}

}  // namespace
}  // namespace pipeshard
