// The gradient is two kernels that each compute the weights again, one for the queries and one for
// the keys and values. So no two blocks add to the same element.
#include "pipeshard/runtime/cuda/kernels/attention/flash.h"

#include "pipeshard/runtime/cuda/kernels/attention/flash_tiles.cuh"

namespace pipeshard::cuda {
namespace {

// The whole cells of queries from which causality hides that key and all later ones.
__device__ __forceinline__ int QueriesBlindTo(const ScoreMask& mask, int key) {
  const int64_t earlier = mask.causal ? mask.positions.CountBefore(key) : 0;
  return earlier < mask.queries ? static_cast<int>(earlier) / kCellSide * kCellSide : mask.queries;
}

// What a block keeps in registers. Within a head, the cells with most causal work come first.
struct Place {
  __device__ Place(int heads, int positions, bool last_is_first) {
    const int cells = CellsAlong(positions);
    const int block = static_cast<int>(blockIdx.x);
    number = block / cells;
    example = number / heads;
    head = number % heads;
    cell = last_is_first ? cells - 1 - block % cells : block % cells;
    first = cell * kCellSide;
  }

  int number;  // Of the head, among those of all examples.
  int example;
  int head;
  int cell;
  int first;
};

// A block that keeps queries, and streams their keys and values.
struct QueryBlock : Place {
  __device__ explicit QueryBlock(const FlashAttention& given)
      : Place(given.heads, given.mask.queries, /*last_is_first=*/true),
        attention(given),
        mask(given, example, head) {}

  __device__ Head Own(const HeadRows& rows) const {
    return {rows, example, head, attention.mask.queries};
  }

  __device__ float* StatisticOf(int side) const {
    const int query = first + OwnRow(side);
    if (attention.statistics == nullptr || query >= attention.mask.queries) return nullptr;
    return attention.statistics + int64_t{number} * attention.mask.queries + query;
  }

  // Calls `use(keys, values, first key, cell)` for each tile.
  template <int kWidth, typename Use>
  __device__ __forceinline__ void StreamKeys(const Use& use) const {
    constexpr int kRows = Tile<kWidth>::kRows;
    __shared__ Tile<kWidth> tiles[2][2];
    const int key_head = head / (attention.heads / attention.key_heads);
    const Head keys(attention.k, example, key_head, attention.mask.keys);
    const Head values(attention.v, example, key_head, attention.mask.keys);
    const int seen = attention.mask.ShownTo(first + kCellSide - 1);
    StreamTiles((seen + kRows - 1) / kRows,
                [&](int tile) { return mask.CellAt(cell, tile * kRows / kCellSide); },
                [&](int tile, int stage) {
                  tiles[stage][0].BeginLoad(keys, tile * kRows);
                  tiles[stage][1].BeginLoad(values, tile * kRows);
                },
                [&](int tile, int stage, Cell kind) {
                  use(tiles[stage][0], tiles[stage][1], tile * kRows, kind);
                });
  }

  const FlashAttention& attention;
  const HeadMask mask;
};

// As many blocks as leave each thread the registers that it needs.
template <int kWidth>
[[maybe_unused]] constexpr int kBlocksOfQueries = kWidth == 64 ? 4 : 3;
template <int kWidth>
[[maybe_unused]] constexpr int kBlocksOfKeys = kWidth == 64 ? 3 : 2;

// The sums so far shrink whenever a larger score turns up.
template <int kWidth>
__global__ void __launch_bounds__(kFlashThreads, kBlocksOfQueries<kWidth>)
    Attend(const __grid_constant__ FlashAttention attention) {
  constexpr int kRows = Tile<kWidth>::kRows;
  const QueryBlock block(attention);
  const Operand<kWidth> q(block.Own(attention.q), block.first);
  Sums<kWidth> y;
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float totals[2] = {};
  block.StreamKeys<kWidth>([&](Tile<kWidth>& keys, Tile<kWidth>& values, int first_key, Cell cell) {
    Sums<kRows> weights = keys.template Dots<kRows>(q, 0);
    const float factor = block.mask.Score<true>(cell, block.first, first_key, weights);
    float peaks[2] = {-INFINITY, -INFINITY};
    weights.ForEach([&](float& dot, int side, int) { peaks[side] = fmaxf(peaks[side], dot); });
    float shrinks[2];
    for (int side = 0; side < 2; ++side) {
      const float peak = CombineRow(peaks[side], [](float a, float b) { return fmaxf(a, b); });
      const float earlier = largest[side];
      largest[side] = fmaxf(earlier, peak * factor);
      shrinks[side] = FastExp2(earlier - largest[side]);
      totals[side] *= shrinks[side];
    }
    y.ForEach([&](float& sum, int side, int) { sum *= shrinks[side]; });
    weights.ForEach([&](float& weight, int side, int) {
      totals[side] += weight = FastExp2(fmaf(weight, factor, -largest[side]));
    });
    values.AddRows(weights, 0, y);
  });
  float shares[2];
  for (int side = 0; side < 2; ++side) {
    const float total = SumRow(totals[side]);
    shares[side] = total == 0 ? 0 : 1 / total;
    float* const statistic = block.StatisticOf(side);
    if (statistic != nullptr && OwnColumn() == 0) *statistic = largest[side] / kLog2E + logf(total);
  }
  y.Store(block.Own(attention.y), block.first, shares);
}

__device__ int64_t FirstSummaryOf(const FlashAttention& attention, int head_number) {
  return int64_t{head_number} * CellsAlong(attention.mask.queries) * kCellSide;
}

// Of one of the thread's two queries. It also stores it.
template <int kWidth>
__device__ __forceinline__ QuerySummary Summarize(const QueryBlock& block, const Operand<kWidth>& y,
                                                  const Operand<kWidth>& dy, int side) {
  float dot = 0;
#pragma unroll
  for (int i = side; i < kWidth / 4; i += 2) {
    const uint32_t a = y.pairs[i / 4][i % 4];
    const uint32_t b = dy.pairs[i / 4][i % 4];
    dot += FirstOf(a) * FirstOf(b) + SecondOf(a) * SecondOf(b);
  }
  const float* const statistic = block.StatisticOf(side);
  const bool has_weights = statistic != nullptr && *statistic != -INFINITY;
  const QuerySummary summary = {has_weights ? *statistic * kLog2E : INFINITY, SumRow(dot)};
  const int64_t index = FirstSummaryOf(block.attention, block.number) + block.first + OwnRow(side);
  if (OwnColumn() == 0) block.attention.summaries[index] = summary;
  return summary;
}

// Turns scores into weights, and the gradient of the weights into that of the scores.
template <int kCount, typename SummaryOf>
__device__ __forceinline__ void ToGradients(float factor, const SummaryOf& summary_of,
                                            Sums<kCount>& scores, Sums<kCount>& dweights) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const QuerySummary summary = summary_of(HalfOf(i), ColumnOf(i));
    float& weight = scores.values[i / 4][i % 4];
    float& gradient = dweights.values[i / 4][i % 4];
    weight = FastExp2(fmaf(weight, factor, -summary.statistic));
    gradient = weight * (gradient - summary.mean_dweight);
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kFlashThreads, kBlocksOfQueries<kWidth> - 1)
    DifferentiateQueries(const __grid_constant__ FlashAttention attention) {
  constexpr int kRows = Tile<kWidth>::kRows;
  const QueryBlock block(attention);
  const Operand<kWidth> q(block.Own(attention.q), block.first);
  const Operand<kWidth> dy(block.Own(attention.dy), block.first);
  const Operand<kWidth> y(block.Own(attention.y), block.first);
  const QuerySummary summaries[2] = {Summarize(block, y, dy, 0), Summarize(block, y, dy, 1)};
  Sums<kWidth> dq;
  block.StreamKeys<kWidth>([&](Tile<kWidth>& keys, Tile<kWidth>& values, int first_key, Cell cell) {
    Sums<kRows> scores = keys.template Dots<kRows>(q, 0);
    const float factor = block.mask.Score<true>(cell, block.first, first_key, scores);
    Sums<kRows> dscores = values.template Dots<kRows>(dy, 0);
    ToGradients(
        factor, [&](int side, int) { return summaries[side]; }, scores, dscores);
    keys.AddRows(dscores, 0, dq);
  });
  dq.Store(block.Own(attention.dq), block.first, {attention.scale, attention.scale});
}

// It streams the queries of every head that shares its keys.
template <int kWidth>
__global__ void __launch_bounds__(kFlashThreads, kBlocksOfKeys<kWidth>)
    DifferentiateKeys(const __grid_constant__ FlashAttention attention) {
  constexpr int kRows = Tile<kWidth>::kRows;
  constexpr int kStep = kRows / 2;
  constexpr int kSummariesOfACopy = sizeof(uint4) / sizeof(QuerySummary);
  __shared__ Tile<kWidth> tiles[2][2];
  __shared__ uint4 summaries[2][kRows / kSummariesOfACopy];
  const Place place(attention.key_heads, attention.mask.keys, /*last_is_first=*/false);
  const auto own = [&](const HeadRows& rows) {
    return Head(rows, place.example, place.head, attention.mask.keys);
  };
  const Operand<kWidth> k(own(attention.k), place.first);
  const Operand<kWidth> v(own(attention.v), place.first);
  Sums<kWidth> dk;
  Sums<kWidth> dv;
  const int members = attention.heads / attention.key_heads;
  const int skipped = QueriesBlindTo(attention.mask, place.first);
  for (int head = place.head * members; head < (place.head + 1) * members; ++head) {
    const HeadMask mask(attention, place.example, head);
    const Head q(attention.q, place.example, head, attention.mask.queries);
    const Head dy(attention.dy, place.example, head, attention.mask.queries);
    const QuerySummary* const of_head =
        attention.summaries + FirstSummaryOf(attention, place.example * attention.heads + head);
    const auto load = [&](int tile, int stage) {
      const int first = skipped + tile * kRows;
      tiles[stage][0].BeginLoad(q, first);
      tiles[stage][1].BeginLoad(dy, first);
      if (threadIdx.x >= kRows / kSummariesOfACopy) return;
      BeginCopy(&summaries[stage][threadIdx.x], of_head + first + threadIdx.x * kSummariesOfACopy,
                true);
    };
    const auto use = [&](int tile, int stage, Cell cell) {
#pragma unroll 1
      for (int row = 0; row < kRows; row += kStep) {
        Sums<kStep> weights = tiles[stage][0].template Dots<kStep>(k, row);
        const float factor =
            mask.Score<false>(cell, place.first, skipped + tile * kRows + row, weights);
        Sums<kStep> dscores = tiles[stage][1].template Dots<kStep>(v, row);
        const auto summary_of = [&](int, int column) {
          const uint4 two = summaries[stage][(row + column) / kSummariesOfACopy];
          return column % 2 == 0 ? QuerySummary{__uint_as_float(two.x), __uint_as_float(two.y)}
                                 : QuerySummary{__uint_as_float(two.z), __uint_as_float(two.w)};
        };
        ToGradients(factor, summary_of, weights, dscores);
        tiles[stage][1].AddRows(weights, row, dv);
        tiles[stage][0].AddRows(dscores, row, dk);
      }
    };
    const auto cell_of = [&](int tile) {
      return mask.CellAt((skipped + tile * kRows) / kCellSide, place.cell);
    };
    StreamTiles((q.rows - skipped + kRows - 1) / kRows, cell_of, load, use);
    __syncthreads();
  }
  dk.Store(own(attention.dk), place.first, {attention.scale, attention.scale});
  dv.Store(own(attention.dv), place.first, {1, 1});
}

using FlashKernel = void (*)(FlashAttention);

// A block for each cell along that many rows of each head. A head of any width is padded to 64 or
// 128.
cudaError_t LaunchCells(FlashKernel narrow, FlashKernel wide, int heads, int positions,
                        const FlashAttention& attention, cudaStream_t stream) {
  return LaunchKernel(attention.q.width <= 64 && attention.v.width <= 64 ? narrow : wide,
                      attention.examples * heads * CellsAlong(positions), kFlashThreads, stream,
                      attention);
}

}  // namespace

cudaError_t LaunchFlashAttention(const FlashAttention& attention, cudaStream_t stream) {
  return LaunchCells(Attend<64>, Attend<kFlashMostWidth>, attention.heads, attention.mask.queries,
                     attention, stream);
}

cudaError_t LaunchFlashGradient(const FlashAttention& attention, cudaStream_t stream) {
  if (const cudaError_t error =
          LaunchCells(DifferentiateQueries<64>, DifferentiateQueries<kFlashMostWidth>,
                      attention.heads, attention.mask.queries, attention, stream)) {
    return error;
  }
  return LaunchCells(DifferentiateKeys<64>, DifferentiateKeys<kFlashMostWidth>, attention.key_heads,
                     attention.mask.keys, attention, stream);
}

}  // namespace pipeshard::cuda
