#include "pipeshard/runtime/cuda/kernels/rows/reduce.h"

#include <cub/block/block_scan.cuh>

#include "pipeshard/runtime/cuda/kernels/block_reduce.cuh"
#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kColumnThreads = 256;
constexpr int kScanThreads = 128;

// One pass, in which blockIdx.y is the piece. Its result is [outer,pieces,inner].
struct Pass : Reduction {
  __device__ int64_t piece_begin() const { return min(n, blockIdx.y * piece_length); }
  __device__ int64_t piece_end() const { return min(n, (blockIdx.y + 1) * piece_length); }
  __device__ bool takes_max() const { return kind == kMax || kind == kMaxAbs; }
  __device__ float identity() const { return kind == kMax ? -INFINITY : 0; }

  __device__ float Term(float value) const {
    return kind == kSumOfSquares ? value * value : kind == kMaxAbs ? fabsf(value) : value;
  }
  __device__ float Combine(float a, float b) const { return takes_max() ? MaxOrNan(a, b) : a + b; }
  __device__ void Finish(int64_t slab, int64_t column, float total) const {
    const int64_t index = (slab * gridDim.y + blockIdx.y) * inner + column;
    Store(result, index, accumulate ? Combine(Load(result, index), total) : total);
  }

  int64_t piece_length;
  bool are_aligned;
};

// For an inner size of 1: a block takes a piece of a row.
__global__ void __launch_bounds__(kMostRowThreads) ReduceRows(Pass pass) {
  for (int64_t row = blockIdx.x; row < pass.outer; row += gridDim.x) {
    const int64_t first = row * pass.n;
    float total = pass.identity();
    ForEachPack(first + pass.piece_begin(), first + pass.piece_end(), pass.are_aligned,
                [&](auto at) {
                  const auto x = Load(pass.x, at);
                  float of_pack = pass.Term(x[0]);
                  for (int i = 1; i < x.size; ++i) of_pack = pass.Combine(of_pack, pass.Term(x[i]));
                  total = pass.Combine(total, of_pack);
                });
    total = pass.takes_max() ? BlockMax(total) : BlockSum(total);
    if (threadIdx.x == 0) pass.Finish(row, 0, total);
  }
}

// This thread's share of the piece's rows. Columns are numbered through all the slabs.
template <int kCount>
__device__ Pack<kCount> ReduceOwnRows(const Pass& pass, int64_t column) {
  Pack<kCount> totals;
  for (int i = 0; i < kCount; ++i) totals[i] = pass.identity();
  if (column >= pass.outer * pass.inner) return totals;
  const int64_t first = column / pass.inner * pass.n * pass.inner + column % pass.inner;
  for (int64_t row = pass.piece_begin() + threadIdx.y; row < pass.piece_end(); row += blockDim.y) {
    const PackAt<kCount> at = {first + row * pass.inner};
    const Pack<kCount> x = Load(pass.x, at);
    if (pass.kind == Reduction::kScaleGradient) {
      const Pack<kCount> dy = Load(pass.dy, at);
      const float mean = Load(pass.statistics, 2 * row);
      const float reciprocal = Load(pass.statistics, 2 * row + 1);
      for (int i = 0; i < kCount; ++i) totals[i] += dy[i] * ((x[i] - mean) * reciprocal);
    } else {
      for (int i = 0; i < kCount; ++i) totals[i] = pass.Combine(totals[i], pass.Term(x[i]));
    }
  }
  return totals;
}

// A float32 that added up to 256 shares one by one would lose more than the shares have.
__device__ float CombineShares(const Pass& pass, const float* shares, unsigned stride) {
  if (pass.takes_max()) {
    float largest = shares[0];
    for (unsigned i = 1; i < blockDim.y; ++i) largest = MaxOrNan(largest, shares[i * stride]);
    return largest;
  }
  double sum = 0;
  for (unsigned i = 0; i < blockDim.y; ++i) sum += shares[i * stride];
  return static_cast<float>(sum);
}

// A block takes a strip of columns: its threads along x take packs, and those along y rows.
template <int kCount>
__global__ void __launch_bounds__(kColumnThreads) ReduceColumns(Pass pass) {
  __shared__ float shares[kColumnThreads * kCount];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned strip = blockDim.x * kCount;
  const int64_t columns = pass.outer * pass.inner;
  for (int64_t first = blockIdx.x * strip; first < columns; first += gridDim.x * strip) {
    const Pack<kCount> own = ReduceOwnRows<kCount>(pass, first + threadIdx.x * kCount);
    for (int i = 0; i < kCount; ++i) shares[thread * kCount + i] = own[i];
    __syncthreads();
    for (unsigned i = thread; i < strip && first + i < columns; i += blockDim.x * blockDim.y) {
      pass.Finish((first + i) / pass.inner, (first + i) % pass.inner,
                  CombineShares(pass, shares + i, strip));
    }
    __syncthreads();
  }
}

// The least power of 2 that is no less than `wanted`, but at most `limit`, which is one too.
unsigned PowerOfTwo(int64_t wanted, unsigned limit) {
  unsigned power = 1;
  while (power < wanted && power < limit) power *= 2;
  return power;
}

bool HasLongRows(int64_t n, int64_t inner) { return inner == 1 && n > kWarpThreads; }

cudaError_t LaunchPass(const Reduction& reduction, int64_t pieces, cudaStream_t stream) {
  const Pass pass = {reduction, (reduction.n + pieces - 1) / pieces,
                     AreAligned(reduction.x, reduction.dy)};
  if (HasLongRows(pass.n, pass.inner) && pass.kind != Reduction::kScaleGradient) {
    return LaunchKernel(ReduceRows, dim3(BlocksForRows(pass.outer), static_cast<unsigned>(pieces)),
                        ThreadsForRow(pass.piece_length, pass.are_aligned), stream, pass);
  }
  const bool is_wide = pass.are_aligned && pass.inner % kWide == 0;
  const int64_t packs = pass.outer * pass.inner / (is_wide ? kWide : 1);
  // Enough threads along x to read whole cache lines, and more of them if there are few rows.
  const unsigned least_across = PowerOfTwo(packs, is_wide ? 8 : kWarpThreads);
  const unsigned down = PowerOfTwo((pass.piece_length + 3) / 4, kColumnThreads / least_across);
  const unsigned across = PowerOfTwo(packs, kColumnThreads / down);
  const dim3 grid(AtMost((packs + across - 1) / across, 2048), static_cast<unsigned>(pieces));
  return LaunchKernel(is_wide ? ReduceColumns<kWide> : ReduceColumns<1>, grid, dim3(across, down),
                      stream, pass);
}

// Running sums are doubles, or unsigned so that overflow wraps.
__device__ void Read(const Scan& scan, int64_t index, double& value) {
  value = Load(scan.x, index);
}
__device__ void Read(const Scan& scan, int64_t index, uint64_t& value) {
  value = static_cast<const uint64_t*>(scan.x.data)[index];
}
__device__ void Write(const Scan& scan, int64_t index, double sum) {
  Store(scan.sums, index, static_cast<float>(sum));
}
__device__ void Write(const Scan& scan, int64_t index, uint64_t sum) {
  static_cast<uint64_t*>(scan.sums.data)[index] = sum;
}

__device__ int64_t RowOfStep(const Scan& scan, int64_t step) {
  return scan.reverse ? scan.n - 1 - step : step;
}

// For an inner size of 1: a block goes along a row, and a thread takes a few neighbours at a time.
template <typename Sum>
__global__ void __launch_bounds__(kScanThreads) ScanRows(Scan scan) {
  constexpr int kItems = 4;
  using BlockScan = cub::BlockScan<Sum, kScanThreads>;
  __shared__ typename BlockScan::TempStorage storage;
  for (int64_t row = blockIdx.x; row < scan.outer; row += gridDim.x) {
    Sum carried = 0;
    for (int64_t tile = 0; tile < scan.n; tile += kScanThreads * kItems) {
      const int64_t first = tile + threadIdx.x * kItems;
      Sum own[kItems] = {};
      for (int i = 0; i < kItems; ++i) {
        if (first + i < scan.n) Read(scan, row * scan.n + RowOfStep(scan, first + i), own[i]);
        if (i > 0) own[i] += own[i - 1];
      }
      Sum before;
      Sum of_tile;
      BlockScan(storage).ExclusiveSum(own[kItems - 1], before, of_tile);
      for (int i = 0; i < kItems; ++i) {
        if (first + i >= scan.n) continue;
        Write(scan, row * scan.n + RowOfStep(scan, first + i), carried + before + own[i]);
      }
      carried += of_tile;
      __syncthreads();
    }
  }
}

template <typename Sum>
__global__ void ScanColumns(Scan scan) {
  ForEachItem(scan.outer * scan.inner, [&](int64_t column) {
    const int64_t first = column / scan.inner * scan.n * scan.inner + column % scan.inner;
    Sum sum = 0;
    for (int64_t step = 0; step < scan.n; ++step) {
      const int64_t index = first + RowOfStep(scan, step) * scan.inner;
      Sum value;
      Read(scan, index, value);
      sum += value;
      Write(scan, index, sum);
    }
  });
}

}  // namespace

cudaError_t LaunchReduction(const Reduction& reduction, int64_t pieces, void* scratch,
                            cudaStream_t stream) {
  if (pieces == 1) return LaunchPass(reduction, 1, stream);
  Reduction first = reduction;
  first.result = {scratch};
  first.accumulate = false;
  if (const cudaError_t error = LaunchPass(first, pieces, stream)) return error;
  Reduction second = reduction;
  const bool takes_max = reduction.kind == Reduction::kMax || reduction.kind == Reduction::kMaxAbs;
  second.kind = takes_max ? Reduction::kMax : Reduction::kSum;
  second.x = first.result;
  second.dy = {};
  second.n = pieces;
  return LaunchPass(second, 1, stream);
}

cudaError_t LaunchScan(const Scan& scan, cudaStream_t stream) {
  if (HasLongRows(scan.n, scan.inner)) {
    return LaunchKernel(scan.holds_integers ? ScanRows<uint64_t> : ScanRows<double>,
                        BlocksForRows(scan.outer), kScanThreads, stream, scan);
  }
  return LaunchForItems(scan.holds_integers ? ScanColumns<uint64_t> : ScanColumns<double>,
                        scan.outer * scan.inner, stream, scan);
}

}  // namespace pipeshard::cuda
