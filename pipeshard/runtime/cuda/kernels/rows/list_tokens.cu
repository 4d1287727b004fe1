#include "pipeshard/runtime/cuda/kernels/rows/list_tokens.h"

#include <cub/block/block_scan.cuh>

#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kListThreads = 128;

__device__ int64_t TileBegin(int64_t size, int64_t ranks, int64_t rank) {
  return size / ranks * rank + (rank < size % ranks ? rank : size % ranks);
}

// The tokens of one rank, as the experts of another need them.
class Traffic {
 public:
  __device__ Traffic(const TokenLists& lists, int64_t source, int64_t target)
      : lists_(lists),
        begin_(TileBegin(lists.size, lists.ranks, source)),
        run_((TileBegin(lists.size, lists.ranks, source + 1) - begin_) * lists.inner),
        first_expert_(TileBegin(lists.experts, lists.ranks, target)),
        end_expert_(TileBegin(lists.experts, lists.ranks, target + 1)) {}

  __device__ int64_t places() const { return lists_.outer * run_; }
  __device__ int64_t TokenAt(int64_t place) const {
    return (place / run_ * lists_.size + begin_) * lists_.inner + place % run_;
  }
  __device__ int64_t CountAt(int64_t place) const {
    if (place >= places()) return 0;
    const int64_t* const choices = lists_.choices + TokenAt(place) * lists_.k;
    for (int64_t slot = 0; slot < lists_.k; ++slot) {
      if (choices[slot] >= first_expert_ && choices[slot] < end_expert_) return 1;
    }
    return 0;
  }

 private:
  const TokenLists& lists_;
  int64_t begin_;
  int64_t run_;
  int64_t first_expert_;
  int64_t end_expert_;
};

// A block writes one rank's part of one list, after counting the parts before it. The block after
// the last rank's fills the list up.
__global__ void __launch_bounds__(kListThreads) ListTokens(TokenLists lists) {
  using BlockScan = cub::BlockScan<int64_t, kListThreads>;
  __shared__ BlockScan::TempStorage storage;
  for (int64_t part = blockIdx.x; part < 2 * (lists.ranks + 1); part += gridDim.x) {
    const bool is_own = part % 2 == 0;
    const int64_t peer = part / 2;
    const auto traffic_with = [&](int64_t other) {
      return Traffic(lists, is_own ? lists.rank : other, is_own ? other : lists.rank);
    };
    int64_t earlier = 0;
    for (int64_t other = 0; other < peer; ++other) {
      const Traffic traffic = traffic_with(other);
      for (int64_t place = threadIdx.x; place < traffic.places(); place += kListThreads)
        earlier += traffic.CountAt(place);
    }
    int64_t before = 0;
    int64_t begin = 0;
    BlockScan(storage).ExclusiveSum(earlier, before, begin);
    __syncthreads();
    int64_t* const list = is_own ? lists.own : lists.needed;
    if (peer == lists.ranks) {
      const int64_t length = is_own ? lists.own_length : lists.outer * lists.size * lists.inner;
      for (int64_t i = begin + threadIdx.x; i < length; i += kListThreads) list[i] = -1;
      continue;
    }
    const Traffic traffic = traffic_with(peer);
    int64_t next = begin;
    for (int64_t first = 0; first < traffic.places(); first += kListThreads) {
      const int64_t place = first + threadIdx.x;
      const int64_t is_needed = traffic.CountAt(place);
      int64_t count = 0;
      BlockScan(storage).ExclusiveSum(is_needed, before, count);
      __syncthreads();
      if (is_needed != 0) list[next + before] = is_own ? place : traffic.TokenAt(place);
      next += count;
    }
    if (threadIdx.x == 0) lists.counts[(is_own ? 0 : lists.ranks) + peer] = next - begin;
  }
}

}  // namespace

cudaError_t LaunchListTokens(const TokenLists& lists, cudaStream_t stream) {
  return LaunchKernel(ListTokens, BlocksForRows(2 * (lists.ranks + 1)), kListThreads, stream,
                      lists);
}

}  // namespace pipeshard::cuda
