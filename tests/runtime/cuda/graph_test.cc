#include "pipeshard/runtime/cuda/graph.h"

#include <gmock/gmock.h>

namespace pipeshard::cuda {
namespace {

TEST(GraphTest, AKernelWaitsOnlyForTheLatestThatItConflictsWith) {
  const std::vector<BoundKernel> kernels = {
      {.writes = {{0, 8}}},
      {.reads = {{0, 4}}, .writes = {{8, 16}}},
      {.reads = {{2, 8}}, .writes = {{16, 24}}},  // Beside the one before.
      {.writes = {{3, 4}}},                       // Overwrites what both have read.
      {.reads = {{24, 32}}, .writes = {{5, 5}}},  // Touches none of it.
      {.writes = {{15, 17}}},
  };
  EXPECT_THAT(DependenciesOf(kernels), testing::ElementsAre(0, 0b1, 0b1, 0b110, 0, 0b110));
}

}  // namespace
}  // namespace pipeshard::cuda
