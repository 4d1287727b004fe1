// Routed products of aligned bfloat16. A block makes a tile of 128 x 128, and copies the next
// strips of its factors to shared memory while tensor cores multiply the present ones.
#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"
#include "pipeshard/runtime/cuda/kernels/rows/routing.h"
#include "pipeshard/runtime/cuda/kernels/tensor_cores.cuh"

namespace pipeshard::cuda {
namespace grouped {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 128;
constexpr int kDepth = 32;
// Each of the eight warps has this much of the tile.
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;
constexpr int kChunksOfAStrip = kSide * kDepth / kWide;
constexpr int kTurns = kChunksOfAStrip / kThreads;

// A tile's rows of the first factor or its columns of the second, for kDepth terms. They lie as in
// global memory, in chunks of 16 bytes, of which eight below each other are in different banks.
template <bool kTermsAdjoin>
struct Strip {
  static constexpr int kChunksOfALine = (kTermsAdjoin ? kDepth : kSide) / kWide;

  // Of the chunk that this thread copies in that turn.
  static __device__ __forceinline__ int LineOf(int turn) {
    return (turn * kThreads + static_cast<int>(threadIdx.x)) / kChunksOfALine;
  }

  __device__ __forceinline__ uint4* At(int line, int chunk) {
    return &chunks[line * kChunksOfALine + (chunk ^ (kTermsAdjoin ? line / 2 % 4 : line % 8))];
  }

  // `source(turn, i, term)` is null outside the factor, and `any` is some valid address.
  template <typename Source>
  __device__ __forceinline__ void BeginLoad(int first_term, const void* any, const Source& source) {
    const int chunk = static_cast<int>(threadIdx.x % kChunksOfALine);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int line = LineOf(turn);
      const void* from = kTermsAdjoin ? source(turn, line, first_term + chunk * kWide)
                                      : source(turn, chunk * kWide, first_term + line);
      BeginCopy(At(line, chunk), from != nullptr ? from : any, from != nullptr);
    }
  }

  // 16 of the rows for 16 terms, as the first operand of MultiplyAdd.
  __device__ __forceinline__ void Read(uint32_t (&pairs)[4], int i, int term) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    i += lane / 8 % 2 * 8;
    term += lane / 16 * 8;
    if constexpr (kTermsAdjoin) {
      LoadMatrices(pairs, At(i + lane % 8, term / kWide));
    } else {
      LoadTransposedMatrices(pairs, At(term + lane % 8, i / kWide));
    }
  }

  uint4 chunks[kChunksOfAStrip];
};

// A thread's sums, in the places that tensor cores give it.
class TileSums {
 public:
  template <typename A, typename B>
  __device__ __forceinline__ void Add(A& a, B& b) {
#pragma unroll
    for (int term = 0; term < kDepth; term += 16) {
      uint32_t columns[kWarpColumns / 16][4];
#pragma unroll
      for (int j = 0; j < kWarpColumns / 16; ++j) b.Read(columns[j], left_ + 16 * j, term);
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        uint32_t rows[4];
        a.Read(rows, top_ + 16 * i, term);
#pragma unroll
        for (int j = 0; j < kWarpColumns / 8; ++j)
          MultiplyAdd(sums_[i][j], rows, columns[j / 2][j % 2], columns[j / 2][j % 2 + 2]);
      }
    }
  }

  // `start_of(i)` is the place in `to` of the tile's row, or negative if it has none.
  template <typename StartOf>
  __device__ __forceinline__ void Store(Floats to, int64_t columns, bool accumulate,
                                        const StartOf& start_of) const {
#pragma unroll
    for (int i = 0; i < kWarpRows / 8; ++i) {
      const int64_t start = start_of(top_ + 8 * i + static_cast<int>(threadIdx.x % 32 / 4));
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        const int column = left_ + 8 * j + static_cast<int>(threadIdx.x % 4 * 2);
        if (start < 0 || column >= columns) continue;
        const float* const pair = &sums_[i / 2][j][i % 2 * 2];
        StorePair(to, start + column, pair[0], pair[1], accumulate);
      }
    }
  }

 private:
  static __device__ __forceinline__ void StorePair(Floats to, int64_t at, float first, float second,
                                                   bool accumulate) {
    if (accumulate) {
      first += Load(to, at);
      second += Load(to, at + 1);
    }
    if (to.is_bfloat16) {
      static_cast<uint32_t*>(to.data)[at / 2] = PairOf(first, second);
    } else {
      static_cast<uint2*>(to.data)[at / 2] = {__float_as_uint(first), __float_as_uint(second)};
    }
  }

  const int top_ = static_cast<int>(threadIdx.x / 32 / (kSide / kWarpColumns)) * kWarpRows;
  const int left_ = static_cast<int>(threadIdx.x / 32 % (kSide / kWarpColumns)) * kWarpColumns;
  float sums_[kWarpRows / 16][kWarpColumns / 8][4] = {};
};

template <bool kTermsOfAAdjoin, bool kTermsOfBAdjoin, typename SourceOfA, typename SourceOfB>
__device__ __forceinline__ TileSums MultiplyTile(int depth, const void* any, const SourceOfA& of_a,
                                                 const SourceOfB& of_b) {
  __shared__ Strip<kTermsOfAAdjoin> a[2];
  __shared__ Strip<kTermsOfBAdjoin> b[2];
  const auto load = [&](int term, int stage) {
    if (term >= depth) return;
    a[stage].BeginLoad(term, any, of_a);
    b[stage].BeginLoad(term, any, of_b);
  };
  TileSums sums;
  __syncthreads();  // For the block's previous tile.
  load(0, 0);
  for (int term = 0, stage = 0; term < depth; term += kDepth, stage ^= 1) {
    AwaitCopies();
    __syncthreads();
    load(term + kDepth, stage ^ 1);
    sums.Add(a[stage], b[stage]);
  }
  return sums;
}

__host__ __device__ int64_t TilesFor(int64_t size) { return (size + kSide - 1) / kSide; }

// Enough for any routing, since each expert's last tile of rows may be partial.
__host__ __device__ int64_t CountTiles(const Routed& routed) {
  return TilesFor(routed.n) * (routed.is_gradient ? routed.held * TilesFor(routed.m)
                                                  : routed.slots / kSide + routed.held);
}

// Of the slot at that place in the order.
__device__ __forceinline__ const uint16_t* RowOf(const Routed& routed, const Routed::Rows& rows,
                                                 int64_t width, int64_t place) {
  const uint32_t row =
      static_cast<uint32_t>(routed.order[place]) / static_cast<uint32_t>(rows.slots_of_a_row);
  return static_cast<const uint16_t*>(rows.data.data) + row * width;
}

template <bool kTermsAdjoin>
__device__ __forceinline__ void MultiplyRows(const Routed& routed, int64_t expert, int64_t top,
                                             int64_t left) {
  const int64_t count = routed.begins[expert + 1] - top;
  const uint16_t* rows[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int i = Strip<true>::LineOf(turn);
    rows[turn] = i < count ? RowOf(routed, routed.x, routed.m, top + i) : nullptr;
  }
  const uint16_t* const matrix = static_cast<const uint16_t*>(routed.weights.data) +
                                 expert * routed.expert_stride + left * routed.n_stride;
  const auto depth = static_cast<int>(routed.m);
  const int64_t columns = routed.n - left;
  MultiplyTile<true, kTermsAdjoin>(
      depth, matrix,
      [&](int turn, int, int term) {
        return rows[turn] != nullptr && term < depth ? rows[turn] + term : nullptr;
      },
      [&](int, int j, int term) {
        const int64_t at = kTermsAdjoin ? j * routed.n_stride + term : term * routed.m_stride + j;
        return j < columns && term < depth ? matrix + at : nullptr;
      })
      .Store(routed.y.data, columns, /*accumulate=*/false,
             [&](int i) { return i < count ? routed.order[top + i] * routed.n + left : -1; });
}

// An expert's tiles count through its rows first, so that blocks share its weights in the cache.
template <bool kTermsAdjoin>
__global__ void __launch_bounds__(kThreads, 2) MultiplyRoutedTiles(const Routed routed) {
  int64_t expert = 0;
  int64_t earlier = 0;  // The tiles of the experts before it.
  for (int64_t tile = blockIdx.x; expert < routed.held;) {
    const int64_t bands = TilesFor(routed.begins[expert + 1] - routed.begins[expert]);
    const int64_t own = tile - earlier;
    if (own < bands * TilesFor(routed.n)) {
      MultiplyRows<kTermsAdjoin>(routed, expert, routed.begins[expert] + own % bands * kSide,
                                 own / bands * kSide);
      tile += gridDim.x;
    } else {
      earlier += bands * TilesFor(routed.n);
      ++expert;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2) SumGradientTiles(const Routed routed) {
  for (int64_t tile = blockIdx.x; tile < CountTiles(routed); tile += gridDim.x) {
    const int64_t left = tile % TilesFor(routed.n) * kSide;
    const int64_t top = tile / TilesFor(routed.n) % TilesFor(routed.m) * kSide;
    const int64_t expert = tile / TilesFor(routed.n) / TilesFor(routed.m);
    const int64_t begin = routed.begins[expert];
    const auto count = static_cast<int>(routed.begins[expert + 1] - begin);
    if (count == 0 && routed.accumulate) continue;
    const auto source_of = [&](const Routed::Rows& rows, int64_t width, int64_t first) {
      return [&, rows, width, first](int, int i, int term) {
        const bool exists = term < count && first + i < width;
        return exists ? RowOf(routed, rows, width, begin + term) + first + i : nullptr;
      };
    };
    MultiplyTile<false, false>(count, routed.x.data.data, source_of(routed.x, routed.m, top),
                               source_of(routed.y, routed.n, left))
        .Store(routed.weights, routed.n - left, routed.accumulate, [&](int i) {
          return top + i < routed.m ? (expert * routed.m + top + i) * routed.n + left : -1;
        });
  }
}

}  // namespace
}  // namespace grouped

cudaError_t LaunchRoutedTiles(const Routed& routed, cudaStream_t stream) {
  const auto multiply = routed.m_stride == 1 ? grouped::MultiplyRoutedTiles<true>
                                             : grouped::MultiplyRoutedTiles<false>;
  return LaunchKernel(routed.is_gradient ? grouped::SumGradientTiles : multiply,
                      BlocksForRows(grouped::CountTiles(routed)), grouped::kThreads, stream,
                      routed);
}

}  // namespace pipeshard::cuda
