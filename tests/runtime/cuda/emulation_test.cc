// The host's emulation of a grid must show the faults that a GPU would.
#include <gtest/gtest.h>

#include <vector>

#include "tests/runtime/cuda/emulation/intrinsics.h"

namespace pipeshard::standin {
namespace {

TEST(EmulationTest, EachThreadRunsOnceAndKeepsItsPlaceAcrossABarrier) {
  std::vector<int> visits(2 * 3 * 4 * 5 * 3 * 7);
  const auto visit = [&] {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    ++visits.at(block * 5 * 3 * 7 + thread);
  };
  const auto kernel = [&] {
    visit();
    __syncthreads();
    visit();
  };
  ASSERT_EQ(RunGrid({2, 3, 4}, {5, 3, 7}, kernel), 0);
  EXPECT_EQ(visits, std::vector(visits.size(), 2));
}

// In each of two rounds, one thread writes a value that all read.
int CountStaleReads(unsigned writer, bool waits_for_writer, bool waits_for_readers) {
  int stale = 0;
  const auto kernel = [&] {
    __shared__ unsigned value;
    for (unsigned round = 1; round <= 2; ++round) {
      if (threadIdx.x == writer) value = 2 * blockIdx.x + round;
      if (waits_for_writer) __syncthreads();
      stale += value == 2 * blockIdx.x + round ? 0 : 1;
      if (waits_for_readers) __syncthreads();
    }
  };
  EXPECT_EQ(RunGrid(8, 64, kernel), 0);
  return stale;
}

TEST(EmulationTest, AMissingBarrierShows) {
  for (const unsigned writer : {0, 63}) {
    EXPECT_EQ(CountStaleReads(writer, true, true), 0);
    EXPECT_GT(CountStaleReads(writer, false, true), 0);
    EXPECT_GT(CountStaleReads(writer, true, false), 0);
  }
}

TEST(EmulationTest, ThreadsAreStuckAtABarrierThatOthersMiss) {
  const auto some_leave = [] {
    if (threadIdx.x < 5) __syncthreads();
  };
  const auto two_barriers = [] {
    if (threadIdx.x < 5) __syncthreads();
    if (threadIdx.x >= 5) __syncthreads();
  };
  const auto some_shuffle = [] {
    if (threadIdx.x < 7) __shfl_sync(~0U, 1, 0);
  };
  EXPECT_EQ(RunGrid(2, 64, some_leave), 5);
  EXPECT_EQ(RunGrid(2, 64, two_barriers), 64);
  EXPECT_EQ(RunGrid(2, 64, some_shuffle), 7);
  EXPECT_EQ(RunGrid(2, 64, [] { __syncthreads(); }), 0);
}

TEST(EmulationTest, ShufflesStayInTheirWarpAndMask) {
  const auto kernel = [] {
    const int thread = static_cast<int>(threadIdx.x);
    const bool is_low = thread % 32 < 16;
    EXPECT_EQ(__shfl_xor_sync(~0U, thread, 5), thread ^ 5);
    EXPECT_EQ(__shfl_sync(~0U, thread, 3, 8), thread / 8 * 8 + 3);
    EXPECT_EQ(__shfl_sync(is_low ? 0xffff : 0xffff0000, thread, 2),
              is_low ? thread / 32 * 32 + 2 : Undefined<int>());
  };
  EXPECT_EQ(RunGrid(2, 96, kernel), 0);
}

TEST(EmulationTest, RefusesWhatIsPastCudasLimits) {
  for (const dim3 grid : {dim3(1U << 31), dim3(1, 65536), dim3(1, 1, 65536)}) {
    EXPECT_EQ(EnqueueGrid(grid, 1, nullptr, [] {}), cudaErrorInvalidConfiguration);
  }
  for (const dim3 block : {dim3(0), dim3(1025), dim3(33, 32), dim3(1, 1, 65)}) {
    EXPECT_EQ(EnqueueGrid(1, block, nullptr, [] {}), cudaErrorInvalidConfiguration);
  }
}

}  // namespace
}  // namespace pipeshard::standin
