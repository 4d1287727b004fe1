#include "pipeshard/runtime/cuda/kernels/rows/routing.h"

#include <cub/block/block_scan.cuh>

#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"
#include "pipeshard/runtime/cuda/kernels/tensor_cores.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kRoutingThreads = 128;
// A block makes a tile of a result. Each of its four warps has a band of 16 rows.
constexpr int kTileSide = 64;
constexpr int kTileDepth = 16;
constexpr int kBandRows = 16;
constexpr int kPatches = kTileSide / 8;

__device__ bool IsBelow(const SortRows& sort, int64_t i, int64_t j) {
  if (sort.holds_integers) {
    const auto* integers = static_cast<const int64_t*>(sort.x.data);
    return integers[i] < integers[j];
  }
  const float a = Load(sort.x, i);
  const float b = Load(sort.x, j);
  return a < b || (isnan(b) && !isnan(a));
}

__global__ void RankElements(SortRows sort) {
  ForEachItem(sort.rows * sort.width, [&](int64_t own) {
    const int64_t row = own / sort.width;
    const int64_t first = row * sort.width;
    int64_t rank = 0;
    for (int64_t other = first; other < first + sort.width && rank < sort.count; ++other) {
      const bool is_below = IsBelow(sort, other, own);
      const bool is_above = IsBelow(sort, own, other);
      rank += (is_below || is_above ? is_above == sort.descending : other < own) ? 1 : 0;
    }
    if (rank < sort.count) sort.places[row * sort.count + rank] = own - first;
  });
}

// A block lists one expert's slots in order, after those of the experts before it. The block after
// the last expert's finds only the end.
__global__ void __launch_bounds__(kRoutingThreads) ListSlots(Routed routed) {
  using BlockScan = cub::BlockScan<int64_t, kRoutingThreads>;
  __shared__ BlockScan::TempStorage storage;
  for (int64_t expert = blockIdx.x; expert <= routed.held; expert += gridDim.x) {
    const int64_t own = routed.tile_begin + expert;
    int64_t earlier = 0;
    for (int64_t slot = threadIdx.x; slot < routed.slots; slot += kRoutingThreads) {
      const int64_t choice = routed.choices[slot];
      if (choice != routed.no_expert && (choice < 0 || choice >= routed.experts))
        Report(routed.fault, choice);
      earlier += choice >= routed.tile_begin && choice < own ? 1 : 0;
    }
    int64_t before = 0;
    int64_t next = 0;
    BlockScan(storage).ExclusiveSum(earlier, before, next);
    __syncthreads();
    if (threadIdx.x == 0) routed.begins[expert] = next;
    for (int64_t first = 0; first < routed.slots && expert < routed.held;
         first += kRoutingThreads) {
      const int64_t slot = first + threadIdx.x;
      const int64_t is_own = slot < routed.slots && routed.choices[slot] == own ? 1 : 0;
      int64_t count = 0;
      BlockScan(storage).ExclusiveSum(is_own, before, count);
      __syncthreads();
      if (is_own != 0) routed.order[next + before] = slot;
      next += count;
    }
  }
}

// A tile's rows of the first factor, or its columns of the second.
using Strip = float[kTileSide][kTileDepth + 1];

// `element(i, term)` is 0 outside the factor. Neighbouring threads read what lies side by side.
template <typename Element>
__device__ __forceinline__ void LoadStrip(Strip& strip, int64_t first_term, bool terms_adjoin,
                                          const Element& element) {
  for (int item = threadIdx.x; item < kTileSide * kTileDepth; item += kRoutingThreads) {
    const int i = terms_adjoin ? item / kTileDepth : item % kTileSide;
    const int term = terms_adjoin ? item % kTileDepth : item / kTileSide;
    strip[i][term] = element(i, first_term + term);
  }
}

// A thread's sums, in the places that tensor cores give it.
class Band {
 public:
  __device__ void Add(const Strip& a, const Strip& b, bool in_bfloat16) {
    if (!in_bfloat16) {
      ForEach([&](int row, int column, float& sum) {
        for (int term = 0; term < kTileDepth; ++term) sum += a[row][term] * b[column][term];
      });
      return;
    }
    const auto pair = [&](const Strip& strip, int i, int term) {
      return PairOf(strip[i][term], strip[i][term + 1]);
    };
    const uint32_t rows[4] = {pair(a, row_, pair_), pair(a, row_ + 8, pair_),
                              pair(a, row_, pair_ + 8), pair(a, row_ + 8, pair_ + 8)};
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int column = 8 * patch + row_ % kBandRows;
      MultiplyAdd(sums_[patch], rows, pair(b, column, pair_), pair(b, column, pair_ + 8));
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(row_ + i / 2 * 8, 8 * patch + pair_ + i % 2, sums_[patch][i]);
    }
  }

 private:
  const int row_ = static_cast<int>(threadIdx.x / 32 * kBandRows + threadIdx.x % 32 / 4);
  const int pair_ = static_cast<int>(threadIdx.x % 4 * 2);
  float sums_[kPatches][4] = {};
};

// `load(a, b, first_term)` fills the strips.
template <typename LoadStrips>
__device__ __forceinline__ Band MultiplyTile(int64_t depth, bool in_bfloat16,
                                             const LoadStrips& load) {
  __shared__ Strip a;
  __shared__ Strip b;
  Band band;
  for (int64_t term = 0; term < depth; term += kTileDepth) {
    load(a, b, term);
    __syncthreads();
    band.Add(a, b, in_bfloat16);
    __syncthreads();
  }
  return band;
}

__host__ __device__ int64_t TilesFor(int64_t size) { return (size + kTileSide - 1) / kTileSide; }

// Enough for any routing, since each expert's last tile may be partial.
__host__ __device__ int64_t MostRowTiles(const Routed& routed) {
  return routed.slots / kTileSide + routed.held;
}

__host__ __device__ int64_t CountTiles(const Routed& routed) {
  return TilesFor(routed.n) *
         (routed.is_gradient ? routed.held * TilesFor(routed.m) : MostRowTiles(routed));
}

// Of the slot at that place in the order.
__device__ float ElementOf(const Routed& routed, const Routed::Rows& rows, int64_t width,
                           int64_t place, int64_t column) {
  return column < width
             ? Load(rows.data, routed.order[place] / rows.slots_of_a_row * width + column)
             : 0;
}

__global__ void __launch_bounds__(kRoutingThreads) ClearOtherSlots(Routed routed) {
  for (int64_t slot = blockIdx.x; slot < routed.slots; slot += gridDim.x) {
    const int64_t expert = routed.choices[slot] - routed.tile_begin;
    if (expert >= 0 && expert < routed.held) continue;
    for (int64_t j = threadIdx.x; j < routed.n; j += kRoutingThreads)
      Store(routed.y.data, slot * routed.n + j, 0);
  }
}

__global__ void __launch_bounds__(kRoutingThreads) MultiplyRouted(Routed routed) {
  for (int64_t tile = blockIdx.x; tile < CountTiles(routed); tile += gridDim.x) {
    const int64_t left = tile % TilesFor(routed.n) * kTileSide;
    int64_t row_tile = tile / TilesFor(routed.n);
    int64_t expert = 0;
    for (; expert < routed.held; ++expert) {
      const int64_t own = TilesFor(routed.begins[expert + 1] - routed.begins[expert]);
      if (row_tile < own) break;
      row_tile -= own;
    }
    if (expert == routed.held) return;
    const int64_t top = routed.begins[expert] + row_tile * kTileSide;
    const int64_t end = routed.begins[expert + 1];
    const bool in_bfloat16 = routed.x.data.is_bfloat16 && routed.weights.is_bfloat16;
    Band band = MultiplyTile(routed.m, in_bfloat16, [&](Strip& a, Strip& b, int64_t first) {
      LoadStrip(a, first, true, [&](int i, int64_t term) {
        return top + i < end ? ElementOf(routed, routed.x, routed.m, top + i, term) : 0;
      });
      LoadStrip(b, first, routed.m_stride == 1, [&](int j, int64_t term) {
        const int64_t at =
            expert * routed.expert_stride + term * routed.m_stride + (left + j) * routed.n_stride;
        return term < routed.m && left + j < routed.n ? Load(routed.weights, at) : 0;
      });
    });
    band.ForEach([&](int i, int j, float sum) {
      if (top + i < end && left + j < routed.n)
        Store(routed.y.data, routed.order[top + i] * routed.n + left + j, sum);
    });
  }
}

__global__ void __launch_bounds__(kRoutingThreads) SumRoutedGradients(Routed routed) {
  for (int64_t tile = blockIdx.x; tile < CountTiles(routed); tile += gridDim.x) {
    const int64_t left = tile % TilesFor(routed.n) * kTileSide;
    const int64_t top = tile / TilesFor(routed.n) % TilesFor(routed.m) * kTileSide;
    const int64_t expert = tile / TilesFor(routed.n) / TilesFor(routed.m);
    const int64_t begin = routed.begins[expert];
    const int64_t count = routed.begins[expert + 1] - begin;
    const bool in_bfloat16 = routed.x.data.is_bfloat16 && routed.y.data.is_bfloat16;
    Band band = MultiplyTile(count, in_bfloat16, [&](Strip& a, Strip& b, int64_t first) {
      LoadStrip(a, first, false, [&](int i, int64_t term) {
        return term < count ? ElementOf(routed, routed.x, routed.m, begin + term, top + i) : 0;
      });
      LoadStrip(b, first, false, [&](int j, int64_t term) {
        return term < count ? ElementOf(routed, routed.y, routed.n, begin + term, left + j) : 0;
      });
    });
    band.ForEach([&](int i, int j, float sum) {
      if (top + i >= routed.m || left + j >= routed.n) return;
      const int64_t at = (expert * routed.m + top + i) * routed.n + left + j;
      Store(routed.weights, at, sum + (routed.accumulate ? Load(routed.weights, at) : 0));
    });
  }
}

}  // namespace

cudaError_t LaunchSort(const SortRows& sort, cudaStream_t stream) {
  return LaunchForItems(RankElements, sort.rows * sort.width, stream, sort);
}

cudaError_t LaunchRouted(const Routed& routed, cudaStream_t stream) {
  if (const cudaError_t error =
          LaunchKernel(ListSlots, BlocksForRows(routed.held + 1), kRoutingThreads, stream, routed))
    return error;
  if (!routed.is_gradient) {
    if (const cudaError_t error = LaunchKernel(ClearOtherSlots, BlocksForRows(routed.slots),
                                               kRoutingThreads, stream, routed))
      return error;
  }
  if (routed.is_aligned) return LaunchRoutedTiles(routed, stream);
  return LaunchKernel(routed.is_gradient ? SumRoutedGradients : MultiplyRouted,
                      BlocksForRows(CountTiles(routed)), kRoutingThreads, stream, routed);
}

}  // namespace pipeshard::cuda
