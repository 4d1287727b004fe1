// The parts of flash.cu's kernels. A block keeps one cell's rows of some tensors in registers, 16
// rows for each warp, and streams tiles of two others through shared memory.
#pragma once

#include <cfloat>

#include "pipeshard/runtime/cuda/kernels/attention/flash.h"
#include "pipeshard/runtime/cuda/kernels/elements.cuh"
#include "pipeshard/runtime/cuda/kernels/tensor_cores.cuh"

namespace pipeshard::cuda {

inline constexpr int kFlashThreads = kCellSide / 16 * 32;
inline constexpr float kLog2E = 1.44269504F;

// In the layouts of MultiplyAdd, a thread has rows OwnRow(0) and OwnRow(1) of its block's cell, and
// of each 8 columns the pair at OwnColumn().
__device__ __forceinline__ int OwnRow(int side) {
  return static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * side;
}
__device__ __forceinline__ int OwnColumn() { return static_cast<int>(threadIdx.x % 4 * 2); }

// Over the four threads that share a row.
template <typename Combine>
__device__ __forceinline__ float CombineRow(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
  return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}
__device__ __forceinline__ float SumRow(float value) {
  return CombineRow(value, [](float a, float b) { return a + b; });
}

// One head's rows. All beyond them, and beyond their width, reads as zero.
struct Head {
  __device__ Head(const HeadRows& all, int example, int head, int positions)
      : data(all.data + example * all.example_stride + head * all.head_stride),
        stride(all.position_stride),
        rows(positions),
        width(all.width) {}

  __device__ bool Has(int row, int column) const { return row < rows && column < width; }
  __device__ uint16_t* At(int row, int column) const { return data + row * stride + column; }

  uint16_t* data;
  int64_t stride;
  int rows;
  int width;
};

// A warp's 16 rows, as the first operands of products.
template <int kWidth>
struct Operand {
  __device__ __forceinline__ Operand(const Head& head, int first_row) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int row = first_row + OwnRow(i % 2);
      const int column = i / 2 * 8 + OwnColumn();
      pairs[i / 4][i % 4] =
          head.Has(row, column) ? *reinterpret_cast<uint32_t*>(head.At(row, column)) : 0;
    }
  }

  uint32_t pairs[kWidth / 16][4];
};

// Where the i-th of a thread's Sums lies.
__device__ __forceinline__ int HalfOf(int i) { return i / 2 % 2; }
__device__ __forceinline__ int ColumnOf(int i) { return i / 4 * 8 + OwnColumn() + i % 2; }

// A warp's 16 rows of float32 sums.
template <int kColumns>
struct Sums {
  // Calls `visit(value, side, column)` for each that this thread has.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(values[i / 4][i % 4], HalfOf(i), ColumnOf(i));
  }

  __device__ __forceinline__ uint32_t RoundedPair(int group, int side, float factor = 1) const {
    return PairOf(values[group][2 * side] * factor, values[group][2 * side + 1] * factor);
  }

  __device__ __forceinline__ void Store(const Head& head, int first_row,
                                        const float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int row = first_row + OwnRow(i % 2);
      const int column = i / 2 * 8 + OwnColumn();
      if (!head.Has(row, column)) continue;
      *reinterpret_cast<uint32_t*>(head.At(row, column)) =
          RoundedPair(i / 2, i % 2, factors[i % 2]);
    }
  }

  float values[kColumns / 8][4] = {};
};

// Some rows of a head, in shared memory.
template <int kWidth>
struct Tile {
  static constexpr int kRows = kCellSide * 64 / kWidth;
  static constexpr int kChunks = kWidth / kWide;

  // Eight rows keep one chunk in eight different banks.
  __device__ __forceinline__ uint4* At(int row, int chunk) {
    return &chunks[row * kChunks + (chunk ^ row % 8)];
  }

  __device__ __forceinline__ void BeginLoad(const Head& head, int first_row) {
    const int chunk = static_cast<int>(threadIdx.x % kChunks);
#pragma unroll
    for (int i = 0; i < kRows; i += kFlashThreads / kChunks) {
      const int row = i + static_cast<int>(threadIdx.x / kChunks);
      const bool exists = head.Has(first_row + row, chunk * kWide);
      BeginCopy(At(row, chunk), exists ? head.At(first_row + row, chunk * kWide) : head.data,
                exists);
    }
  }

  // The product of each row of `a` with each of kCount rows of the tile.
  template <int kCount>
  __device__ __forceinline__ Sums<kCount> Dots(const Operand<kWidth>& a, int first_row) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    Sums<kCount> dots;
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kCount / 16; ++n) {
        uint32_t b[4];
        LoadMatrices(b, At(first_row + n * 16 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        MultiplyAdd(dots.values[2 * n], a.pairs[k], b[0], b[1]);
        MultiplyAdd(dots.values[2 * n + 1], a.pairs[k], b[2], b[3]);
      }
    }
    return dots;
  }

  // Adds kCount rows of the tile to `sums`, by weights that are rounded to bfloat16.
  template <int kCount>
  __device__ __forceinline__ void AddRows(const Sums<kCount>& weights, int first_row,
                                          Sums<kWidth>& sums) {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int k = 0; k < kCount / 16; ++k) {
      const uint32_t a[4] = {weights.RoundedPair(2 * k, 0), weights.RoundedPair(2 * k, 1),
                             weights.RoundedPair(2 * k + 1, 0), weights.RoundedPair(2 * k + 1, 1)};
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        uint32_t b[4];
        LoadTransposedMatrices(b, At(first_row + k * 16 + lane % 16, 2 * n + lane / 16));
        MultiplyAdd(sums.values[2 * n], a, b[0], b[1]);
        MultiplyAdd(sums.values[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  uint4 chunks[kRows * kChunks];
};

// Calls `use(tile, stage, cell)` for each of `count` tiles whose `cell_of(tile)` is not hidden,
// while the copies that `load(tile, stage)` begins bring the next to the other of two stages.
template <typename CellOf, typename LoadTile, typename Use>
__device__ __forceinline__ void StreamTiles(int count, const CellOf& cell_of, const LoadTile& load,
                                            const Use& use) {
  Cell next_cell = Cell::kHidden;
  const auto shown_from = [&](int tile) {
    while (tile < count && (next_cell = cell_of(tile)) == Cell::kHidden) ++tile;
    return tile;
  };
  int next = shown_from(0);
  if (next < count) load(next, 0);
  for (int stage = 0; next < count; stage ^= 1) {
    const int tile = next;
    const Cell cell = next_cell;
    next = shown_from(tile + 1);
    AwaitCopies();
    __syncthreads();
    if (next < count) load(next, stage ^ 1);
    use(tile, stage, cell);
  }
}

// One head's part of the mask.
class HeadMask {
 public:
  __device__ HeadMask(const FlashAttention& attention, int example, int head)
      : mask_(attention.mask),
        scale_(attention.scale),
        bias_start_(example * mask_.strides.example + head * mask_.strides.head),
        number_((mask_.examples > 1 ? example * mask_.heads : 0) + (mask_.heads > 1 ? head : 0)) {}

  __device__ __forceinline__ Cell CellAt(int query_cell, int key_cell) const {
    if (key_cell * kCellSide >= mask_.ShownTo((query_cell + 1) * kCellSide - 1))
      return Cell::kHidden;
    const int64_t row = int64_t{number_} * CellsAlong(mask_.queries) + query_cell;
    const Cell cell =
        has_bias() ? mask_.cells[row * CellsAlong(mask_.keys) + key_cell] : Cell::kPlain;
    const bool has_edge = (key_cell + 1) * kCellSide > mask_.ShownTo(query_cell * kCellSide);
    return cell == Cell::kPlain && has_edge ? Cell::kMixed : cell;
  }

  // Changes dot products so that, times the positive factor that it returns, they are the scores
  // less their query's offset, to the base 2. Their rows are queries, or else keys.
  template <bool kRowsAreQueries, int kCount>
  __device__ __forceinline__ float Score(Cell cell, int first_row, int first_column,
                                         Sums<kCount>& dots) const {
    if (cell == Cell::kPlain && scale_ > 0) return scale_ * kLog2E;
    dots.ForEach([&](float& dot, int side, int column) {
      const int query = kRowsAreQueries ? first_row + OwnRow(side) : first_column + column;
      const int key = kRowsAreQueries ? first_column + column : first_row + OwnRow(side);
      const bool is_seen = query < mask_.queries && key < mask_.ShownTo(query);
      dot = !is_seen ? -INFINITY : has_bias() ? Biased(dot, query, key) : dot * scale_;
      // Never fused with what follows, so that a score as low as a mask less itself is exactly 0.
      dot = __fmul_rn(dot, kLog2E);
    });
    return 1;
  }

 private:
  __device__ bool has_bias() const { return mask_.bias.data != nullptr; }

  __device__ __forceinline__ float Biased(float dot, int query, int key) const {
    const float bias =
        Load(mask_.bias, bias_start_ + query * mask_.strides.query + key * mask_.strides.key);
    return fmaf(dot, scale_, bias) - mask_.offsets[int64_t{number_} * mask_.queries + query];
  }

  const ScoreMask& mask_;
  float scale_;
  int64_t bias_start_;
  int number_;
};

}  // namespace pipeshard::cuda
