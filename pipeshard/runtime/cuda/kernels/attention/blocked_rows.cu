#include <cfloat>

#include "pipeshard/base/random.h"
#include "pipeshard/runtime/cuda/kernels/attention/blocked_rows.h"
#include "pipeshard/runtime/cuda/kernels/elements.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kBlockThreads = 128;
// The threads that share a row: half a warp, so that short rows leave few idle.
constexpr int kRowThreads = 16;
constexpr int kBlockRows = kBlockThreads / kRowThreads;
constexpr int64_t kMostGradientBlocks = int64_t{1} << 20;

// The threads of this one's row, among those of its warp.
__device__ unsigned RowMask() { return 0xffffU << (threadIdx.x & kRowThreads); }

__device__ float RowMax(float value) {
  for (int distance = kRowThreads / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(RowMask(), value, distance));
  }
  return value;
}

__device__ float RowSum(float value) {
  for (int distance = kRowThreads / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(RowMask(), value, distance);
  }
  return value;
}

struct ScoreRow {
  int64_t start = 0;
  int64_t visible = 0;  // The keys from here on have no weight.
  int64_t bias_start = 0;
  int64_t number = 0;  // Among the queries of all heads.
  float sink = -INFINITY;
  float dropout_rate = 0;
  int64_t dropout_key = 0;
  uint64_t dropout_first = 0;
};

__device__ __forceinline__ ScoreRow LocateRow(const AttentionRows& rows, int64_t index) {
  const ScoreBlock& block = rows.block;
  const int64_t position = index / block.members;
  const int64_t query = block.first_query + position % block.queries;
  const int64_t shown = block.causal ? block.positions.Of(query) + 1 : block.real_keys;
  ScoreRow row = {index * block.keys, shown < block.real_keys ? shown : block.real_keys};
  const int64_t group = block.first_group + position / block.queries;
  const int64_t head = group * block.members + index % block.members;
  const auto at = [&](const BiasAxes& strides) {
    return head / block.heads * strides.example + head % block.heads * strides.head +
           query * strides.query;
  };
  const auto float_of = [&](const OfQueries& tensor) {
    return Load(Floats{tensor.data, tensor.is_bfloat16}, at(tensor.strides));
  };
  row.number = head * block.all_queries + query;
  row.bias_start = at(rows.bias_strides);
  if (rows.sinks.data != nullptr) row.sink = float_of(rows.sinks);
  if (rows.dropout_key.data == nullptr) return row;
  row.dropout_rate = float_of(rows.dropout_rate);
  row.dropout_key = static_cast<int64_t*>(rows.dropout_key.data)[at(rows.dropout_key.strides)];
  row.dropout_first =
      static_cast<uint64_t*>(rows.dropout_firsts.data)[at(rows.dropout_firsts.strides)];
  return row;
}

// What dropout multiplies a key's weight by.
__device__ __forceinline__ float Survival(const ScoreRow& row, int64_t key) {
  if (row.dropout_rate == 0) return 1;
  const float chance =
      RandomUniformAt(row.dropout_key, static_cast<int64_t>(row.dropout_first + key));
  return chance < row.dropout_rate ? 0 : 1 / (1 - row.dropout_rate);
}

__device__ __forceinline__ Pack<kWide> LoadScores(const AttentionRows& rows, const ScoreRow& row,
                                                  int64_t key) {
  Pack<kWide> scores = Load(Floats{rows.scores}, PackAt<kWide>{row.start + key});
  if (rows.bias.data == nullptr && rows.soft_cap == 0 && key + kWide <= row.visible) return scores;
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    if (rows.soft_cap > 0) scores[i] = rows.soft_cap * tanhf(scores[i] / rows.soft_cap);
    if (key + i >= row.visible) {
      scores[i] = -INFINITY;
    } else if (rows.bias.data != nullptr) {
      scores[i] += Load(rows.bias, row.bias_start + (key + i) * rows.bias_strides.key);
    }
  }
  return scores;
}

// From the gradient of the capped scores to that of the products.
__device__ __forceinline__ void Uncap(const AttentionRows& rows, const PackAt<kWide>& at,
                                      Pack<kWide>& dscores) {
  const Pack<kWide> scores = Load(Floats{rows.scores}, at);
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    const float share = tanhf(scores[i] / rows.soft_cap);
    dscores[i] *= 1 - share * share;
  }
}

// A key's weight is exp(score - largest) * share.
struct RowStatistics {
  float largest;
  float share;
  float mean_dweight;
};

// In one pass: the sums so far shrink whenever a larger score turns up.
template <bool kIsGradient>
__device__ __forceinline__ RowStatistics Measure(const AttentionRows& rows, const ScoreRow& row) {
  float largest = -FLT_MAX;
  float sum = 0;
  float dweight_sum = 0;
  for (int64_t key = threadIdx.x % kRowThreads * kWide; key < row.visible;
       key += kRowThreads * kWide) {
    const Pack<kWide> scores = LoadScores(rows, row, key);
    Pack<kWide> dweights = {};
    if (kIsGradient) dweights = Load(Floats{rows.dweights}, PackAt<kWide>{row.start + key});
    const float earlier = largest;
#pragma unroll
    for (int i = 0; i < kWide; ++i) largest = fmaxf(largest, scores[i]);
    const float shrink = expf(earlier - largest);
    sum *= shrink;
    dweight_sum *= shrink;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const float term = expf(scores[i] - largest);
      sum += term;
      if (kIsGradient) dweight_sum += term * dweights[i] * Survival(row, key + i);
    }
  }
  const float row_largest = fmaxf(RowMax(largest), row.sink);
  const float shrink = expf(largest - row_largest);
  sum = RowSum(sum * shrink) + expf(row.sink - row_largest);
  const float share = sum == 0 ? 0 : 1 / sum;
  return {row_largest, share, kIsGradient ? RowSum(dweight_sum * shrink) * share : 0};
}

__device__ void StoreStatistic(const AttentionRows& rows, const ScoreRow& row,
                               const RowStatistics& measured) {
  float offset = 0;
  if (rows.bias.data != nullptr) {
    offset = -INFINITY;
    for (int64_t key = threadIdx.x % kRowThreads; key < row.visible; key += kRowThreads) {
      offset = fmaxf(offset, Load(rows.bias, row.bias_start + key * rows.bias_strides.key));
    }
    offset = RowMax(offset);
  }
  if (threadIdx.x % kRowThreads != 0) return;
  rows.statistics[row.number] =
      measured.share == 0 ? -INFINITY : measured.largest - offset - logf(measured.share);
}

template <bool kIsGradient>
__global__ void __launch_bounds__(kBlockThreads) WeighRows(const AttentionRows rows) {
  const int64_t index = int64_t{blockIdx.x} * kBlockRows + threadIdx.x / kRowThreads;
  if (index >= rows.block.groups * rows.block.queries * rows.block.members) return;
  const ScoreRow row = LocateRow(rows, index);
  const RowStatistics statistics = Measure<kIsGradient>(rows, row);
  if (!kIsGradient && rows.statistics != nullptr) StoreStatistic(rows, row, statistics);
  if (kIsGradient && rows.dsinks != nullptr && threadIdx.x % kRowThreads == 0) {
    rows.dsinks[row.number] =
        -expf(row.sink - statistics.largest) * statistics.share * statistics.mean_dweight;
  }
  for (int64_t key = threadIdx.x % kRowThreads * kWide; key < rows.block.keys;
       key += kRowThreads * kWide) {
    const PackAt<kWide> at = {row.start + key};
    Pack<kWide> weights = {};
    Pack<kWide> dscores = {};
    if (key < row.visible) {
      weights = LoadScores(rows, row, key);
      if (kIsGradient) dscores = Load(Floats{rows.dweights}, at);
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        weights[i] = expf(weights[i] - statistics.largest) * statistics.share;
        const float survival = Survival(row, key + i);
        dscores[i] = weights[i] * (dscores[i] * survival - statistics.mean_dweight);
        weights[i] *= survival;
      }
    }
    if (kIsGradient && rows.keeps_exact_dscores) Store(Floats{rows.dweights}, at, dscores);
    if (kIsGradient && rows.soft_cap > 0 && key < row.visible) Uncap(rows, at, dscores);
    Store(rows.weights, at, weights);
    if (kIsGradient) Store(rows.dscores, at, dscores);
  }
}

struct IndexRange {
  int64_t begin;
  int64_t end;
};

// The indices of `all` whose terms go to one index of a dimension of the gradient.
__device__ IndexRange Summed(IndexRange all, int64_t size, int64_t index) {
  return size == 1 ? all : IndexRange{index, index + 1};
}

__host__ __device__ IndexRange HeadsOf(const ScoreBlock& block) {
  return {block.first_group * block.members, (block.first_group + block.groups) * block.members};
}

// The box of the gradient that a block adds to.
struct BiasBox {
  BiasAxes first;
  BiasAxes sizes;
};

__host__ __device__ BiasBox BoxOf(const BiasGradient& gradient) {
  const ScoreBlock& block = gradient.block;
  BiasBox box = {{}, gradient.shape};
  if (gradient.shape.example > 1) {
    box.first.example = HeadsOf(block).begin / block.heads;
    box.sizes.example = (HeadsOf(block).end - 1) / block.heads + 1 - box.first.example;
  }
  if (gradient.shape.query > 1) {
    box.first.query = block.first_query;
    box.sizes.query = block.queries;
  }
  box.sizes.key = block.keys < block.real_keys ? block.keys : block.real_keys;
  return box;
}

__host__ __device__ int64_t Volume(const BiasAxes& sizes) {
  return sizes.example * sizes.head * sizes.query * sizes.key;
}

__device__ __forceinline__ float SumOfTerms(const BiasGradient& gradient, const BiasAxes& at) {
  const ScoreBlock& block = gradient.block;
  const IndexRange held = HeadsOf(block);
  const IndexRange examples = Summed({held.begin / block.heads, (held.end - 1) / block.heads + 1},
                                     gradient.shape.example, at.example);
  const IndexRange heads = Summed({0, block.heads}, gradient.shape.head, at.head);
  const IndexRange queries =
      Summed({0, block.queries}, gradient.shape.query, at.query - block.first_query);
  float sum = 0;
  for (int64_t example = examples.begin; example < examples.end; ++example) {
    const int64_t first = example * block.heads - held.begin;
    const int64_t end = min(first + heads.end, held.end - held.begin);
    for (int64_t head = max(first + heads.begin, int64_t{0}); head < end; ++head) {
      const int64_t first_row =
          head / block.members * block.queries * block.members + head % block.members;
      float of_head = 0;
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        of_head += gradient.dscores[(first_row + query * block.members) * block.keys + at.key];
      }
      sum += of_head;
    }
  }
  return sum;
}

__global__ void __launch_bounds__(kBlockThreads) AddBiasGradient(const BiasGradient gradient) {
  const BiasBox box = BoxOf(gradient);
  const BiasAxes shape = gradient.shape;
  for (int64_t index = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; index < Volume(box.sizes);
       index += int64_t{gridDim.x} * kBlockThreads) {
    const int64_t row = index / box.sizes.key;
    const int64_t head = row / box.sizes.query;
    const BiasAxes at = {box.first.example + head / box.sizes.head, head % box.sizes.head,
                         box.first.query + row % box.sizes.query, index % box.sizes.key};
    const int64_t target_row = (at.example * shape.head + at.head) * shape.query + at.query;
    gradient.dbias[target_row * shape.key + at.key] += SumOfTerms(gradient, at);
  }
}

}  // namespace

cudaError_t LaunchAttentionRows(const AttentionRows& rows, cudaStream_t stream) {
  const int64_t count = rows.block.groups * rows.block.queries * rows.block.members;
  void (*const kernel)(AttentionRows) =
      rows.dweights != nullptr ? WeighRows<true> : WeighRows<false>;
  return LaunchKernel(kernel, dim3(static_cast<unsigned>((count + kBlockRows - 1) / kBlockRows)),
                      dim3(kBlockThreads), stream, rows);
}

cudaError_t LaunchBiasGradient(const BiasGradient& gradient, cudaStream_t stream) {
  const int64_t needed = (Volume(BoxOf(gradient).sizes) + kBlockThreads - 1) / kBlockThreads;
  const int64_t blocks = needed < kMostGradientBlocks ? needed : kMostGradientBlocks;
  return LaunchKernel(AddBiasGradient, dim3(static_cast<unsigned>(blocks)), dim3(kBlockThreads),
                      stream, gradient);
}

}  // namespace pipeshard::cuda
