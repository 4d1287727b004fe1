// A block's threads along x share a row, and those along y take different rows. A thread keeps to
// its columns, so it can sum their gradients over all of its rows in registers.
#include "pipeshard/runtime/cuda/kernels/rows/norm_gradients.h"

#include "pipeshard/plan/backends/cuda_row_scratch.h"
#include "pipeshard/runtime/cuda/kernels/block_reduce.cuh"
#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kMostPacks = 2;  // Of a row, for one thread.
constexpr int kFinishingRows = 32;

// Sums both over the threads of a row. `turn` alternates, which saves a second barrier.
__device__ __forceinline__ float2 SumOverRow(float2 own, int turn) {
  __shared__ float2 of_warps[2][kMostRowThreads / kWarpThreads];
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    own.x += __shfl_xor_sync(0xffffffff, own.x, distance);
    own.y += __shfl_xor_sync(0xffffffff, own.y, distance);
  }
  const unsigned warps = blockDim.x / kWarpThreads;
  float2* const of_row = of_warps[turn] + threadIdx.y * warps;
  if (threadIdx.x % kWarpThreads == 0) of_row[threadIdx.x / kWarpThreads] = own;
  __syncthreads();
  float2 sum = of_row[0];
  for (unsigned i = 1; i < warps; ++i) sum = {sum.x + of_row[i].x, sum.y + of_row[i].y};
  return sum;
}

__device__ __forceinline__ int ColumnOfPack(int pack) {
  return static_cast<int>(pack * blockDim.x + threadIdx.x) * kWide;
}

// Adds up what the block's threads along y hold for each column.
template <int kPacks>
__device__ __forceinline__ void StoreBlockSums(const Pack<kWide> (&own)[kPacks], int64_t width,
                                               float* sums) {
  __shared__ float shares[kMostRowThreads * kWide * kPacks];
  const unsigned stride = blockDim.x * kWide * kPacks;
  __syncthreads();
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    for (int i = 0; i < kWide; ++i)
      shares[threadIdx.y * stride + ColumnOfPack(pack) + i] = own[pack][i];
  }
  __syncthreads();
  for (unsigned column = threadIdx.y * blockDim.x + threadIdx.x; column < width;
       column += blockDim.x * blockDim.y) {
    float sum = 0;
    for (unsigned y = 0; y < blockDim.y; ++y) sum += shares[y * stride + column];
    sums[column] = sum;
  }
}

template <bool kIsNarrow, int kPacks>
__global__ void __launch_bounds__(kMostRowThreads, kMostPacks / kPacks)
    DifferentiateNorm(const NormGradients gradients) {
  const NormRows& norm = gradients.rows;
  // With a constant type, the loads of a row have no branch between them.
  const auto typed = [](Floats floats) { return Floats{floats.data, kIsNarrow}; };
  const float share = 1 / static_cast<float>(norm.width);
  Pack<kWide> dscale[kPacks] = {};
  Pack<kWide> dbias[kPacks] = {};
  int turn = 0;
  for (int64_t first = blockIdx.x * blockDim.y; first < norm.rows;
       first += gridDim.x * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    const auto is_mine = [&](int pack) {
      return row < norm.rows && ColumnOfPack(pack) < norm.width;
    };
    const auto place = [&](int pack) {
      return PackAt<kWide>{row * norm.width + ColumnOfPack(pack)};
    };
    const float mean = is_mine(0) ? Load(norm.statistics, 2 * row) : 0;
    const float reciprocal = is_mine(0) ? Load(norm.statistics, 2 * row + 1) : 0;
    Pack<kWide> x[kPacks];
    Pack<kWide> dy[kPacks];
    Pack<kWide> addend[kPacks] = {};
    float2 sums = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!is_mine(pack)) continue;
      x[pack] = Load(typed(norm.x), place(pack));
      dy[pack] = Load(typed(norm.dy), place(pack));
      if (norm.addend.data != nullptr) addend[pack] = Load(typed(norm.addend), place(pack));
      const Pack<kWide> scale = Load(norm.scale, PackAt<kWide>{ColumnOfPack(pack)});
      dbias[pack] += dy[pack];
      for (int i = 0; i < kWide; ++i) {
        x[pack][i] = (x[pack][i] - mean) * reciprocal;
        dscale[pack][i] += dy[pack][i] * x[pack][i];
        dy[pack][i] *= scale[i];
        sums = {sums.x + dy[pack][i], sums.y + dy[pack][i] * x[pack][i]};
      }
    }
    sums = SumOverRow(sums, turn ^= 1);
    const float shift = norm.subtract_mean ? sums.x * share : 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!is_mine(pack)) continue;
      for (int i = 0; i < kWide; ++i) {
        addend[pack][i] += (dy[pack][i] - (sums.y * share * x[pack][i] + shift)) * reciprocal;
      }
      Store(typed(norm.result), place(pack), addend[pack]);
    }
  }
  float* const of_block = gradients.block_sums + blockIdx.x * norm.width;
  if (gradients.sums > 0) StoreBlockSums(dscale, norm.width, of_block);
  if (gradients.sums > 1) StoreBlockSums(dbias, norm.width, of_block + gridDim.x * norm.width);
}

struct Finishing {
  NormGradients gradients;
  unsigned blocks;
};

// A block takes a warp's width of columns, of dscale or of dbias by blockIdx.y.
__global__ void __launch_bounds__(kWarpThreads* kFinishingRows)
    FinishSums(const Finishing finishing) {
  __shared__ float shares[kFinishingRows][kWarpThreads];
  const NormGradients& gradients = finishing.gradients;
  const int64_t width = gradients.rows.width;
  const int64_t column = blockIdx.x * kWarpThreads + threadIdx.x;
  const float* const terms = gradients.block_sums + blockIdx.y * finishing.blocks * width + column;
  float own = 0;
  for (unsigned block = threadIdx.y; block < finishing.blocks && column < width;
       block += kFinishingRows) {
    own += terms[block * width];
  }
  shares[threadIdx.y][threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  float& result = (blockIdx.y == 0 ? gradients.dscale : gradients.dbias)[column];
  double sum = gradients.accumulate ? result : 0;
  for (const auto& share : shares) sum += share[threadIdx.x];
  result = static_cast<float>(sum);
}

}  // namespace

bool FitsOnePass(const NormRows& norm) {
  const auto is_like_x = [&](Floats other) {
    return other.data == nullptr || other.is_bfloat16 == norm.x.is_bfloat16;
  };
  return norm.rows > 0 && norm.width % kWide == 0 &&
         norm.width <= kMostRowThreads * kWide * kMostPacks &&
         AreAligned(norm.x, norm.dy, norm.scale, norm.addend, norm.result) && is_like_x(norm.dy) &&
         is_like_x(norm.addend) && is_like_x(norm.result);
}

cudaError_t LaunchNormGradients(const NormGradients& gradients, cudaStream_t stream) {
  const NormRows& norm = gradients.rows;
  const int packs = norm.width > kMostRowThreads * kWide ? kMostPacks : 1;
  const auto warps_for = [](int64_t threads) {
    return static_cast<unsigned>((threads + kWarpThreads - 1) / kWarpThreads);
  };
  const unsigned across = kWarpThreads * warps_for((norm.width / kWide + packs - 1) / packs);
  const unsigned down = kMostRowThreads / across;
  const unsigned blocks = AtMost((norm.rows + down - 1) / down, kCudaNormGradientBlocks);
  void (*const kernels[2][kMostPacks])(NormGradients) = {
      {DifferentiateNorm<false, 1>, DifferentiateNorm<false, kMostPacks>},
      {DifferentiateNorm<true, 1>, DifferentiateNorm<true, kMostPacks>}};
  if (const cudaError_t error = LaunchKernel(kernels[norm.x.is_bfloat16 ? 1 : 0][packs - 1], blocks,
                                             dim3(across, down), stream, gradients)) {
    return error;
  }
  return LaunchKernel(FinishSums, dim3(warps_for(norm.width), gradients.sums),
                      dim3(kWarpThreads, kFinishingRows), stream, {gradients, blocks});
}

}  // namespace pipeshard::cuda
