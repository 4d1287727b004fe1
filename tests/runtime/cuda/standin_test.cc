// The rules of the libraries that the back end's interfaces give no way to break.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <array>
#include <thread>

#include "tests/runtime/cuda/standin/violations.h"

namespace pipeshard::standin {
namespace {

using testing::HasSubstr;

ncclResult_t Poll(ncclComm_t communicator) {
  ncclResult_t state = ncclInProgress;
  while (ncclCommGetAsyncError(communicator, &state) == ncclSuccess && state == ncclInProgress) {
    std::this_thread::yield();
  }
  return state;
}

class StandInTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    ASSERT_EQ(cudaMalloc(&memory_, 8), cudaSuccess);
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), cudaSuccess);
  }

  void TearDown() override {
    for (ncclComm_t rank : ranks_) ncclCommAbort(rank);
    EXPECT_EQ(cudaStreamDestroy(stream_), cudaSuccess);
    EXPECT_EQ(cudaFree(memory_), cudaSuccess);
    EXPECT_EQ(TakeViolation(), "");
  }

  // Rank 0 is on device 0, which stays current.
  void StartRanks(int second_device) {
    ncclUniqueId id;
    ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
    for (const int rank : {1, 0}) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      cudaSetDevice(rank * second_device);
      ASSERT_EQ(ncclCommInitRankConfig(&ranks_[rank], 2, id, rank, &config), ncclInProgress);
    }
  }

  ncclResult_t AllReduce() {
    return ncclAllReduce(memory_, memory_, 8, ncclUint8, ncclSum, ranks_[0], stream_);
  }

  void* memory_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::array<ncclComm_t, 2> ranks_ = {};
};

TEST_F(StandInTest, RefusesPageableMemoryInAnAsynchronousCopy) {
  int64_t pageable = 0;
  EXPECT_NE(cudaMemcpyAsync(memory_, &pageable, 8, cudaMemcpyHostToDevice, stream_), cudaSuccess);
  EXPECT_THAT(TakeViolation(), HasSubstr("pageable"));
}

TEST_F(StandInTest, RefusesAnAccessPastAnAllocation) {
  EXPECT_EQ(cudaMemsetAsync(memory_, 0, 8, stream_), cudaSuccess);
  EXPECT_NE(cudaMemsetAsync(memory_, 0, 9, stream_), cudaSuccess);
  EXPECT_THAT(TakeViolation(), HasSubstr("outside the memory of device 0"));
}

TEST_F(StandInTest, DoesNotOrderAPlainCopyWithANonBlockingStream) {
  int64_t read = 0;
  ASSERT_EQ(cudaMemsetAsync(memory_, 1, 8, stream_), cudaSuccess);
  EXPECT_NE(cudaMemcpy(&read, memory_, 8, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_THAT(TakeViolation(), HasSubstr("a missing event wait"));
  ASSERT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  EXPECT_EQ(cudaMemcpy(&read, memory_, 8, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_EQ(read, 0x0101010101010101);
}

TEST_F(StandInTest, RefusesTwoRanksOnOneGpu) {
  StartRanks(/*second_device=*/0);
  for (ncclComm_t rank : ranks_) EXPECT_EQ(Poll(rank), ncclInvalidUsage);
}

TEST_F(StandInTest, RefusesACommunicatorThatWasNotPolled) {
  StartRanks(/*second_device=*/1);
  EXPECT_EQ(AllReduce(), ncclInvalidArgument);
  EXPECT_THAT(TakeViolation(), HasSubstr("has not been polled to success"));
}

TEST_F(StandInTest, HoldsAStreamUntilAnAbortAndRefusesToAllocateMeanwhile) {
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/1);
  StartRanks(/*second_device=*/1);
  ASSERT_EQ(Poll(ranks_[0]), ncclSuccess);
  ASSERT_EQ(AllReduce(), ncclInProgress);
  ASSERT_EQ(Poll(ranks_[0]), ncclSuccess);
  for (int i = 0; i < 20; ++i) EXPECT_EQ(cudaStreamQuery(stream_), cudaErrorNotReady);
  void* more = nullptr;
  EXPECT_NE(cudaMalloc(&more, 8), cudaSuccess);
  EXPECT_THAT(TakeViolation(), HasSubstr("cudaMalloc may deadlock"));
  EXPECT_EQ(ncclCommAbort(ranks_[0]), ncclSuccess);
  ranks_[0] = nullptr;
  EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
}

}  // namespace
}  // namespace pipeshard::standin
