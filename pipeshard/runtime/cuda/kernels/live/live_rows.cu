#include "pipeshard/runtime/cuda/kernels/live/live_rows.h"

#include <cub/block/block_scan.cuh>

#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kSurveyThreads = 512;

// One block, whose threads each take a run of rows.
__global__ void __launch_bounds__(kSurveyThreads) SurveyLiveRows(const LiveSurvey survey) {
  using BlockScan = cub::BlockScan<int64_t, kSurveyThreads>;
  __shared__ BlockScan::TempStorage storage;
  const int64_t run = (int64_t{survey.count} + kSurveyThreads - 1) / kSurveyThreads;
  const int64_t begin = threadIdx.x * run;
  const int64_t end = begin + run < survey.count ? begin + run : survey.count;
  int64_t own = 0;
  for (int64_t row = begin; row < end; ++row) own += survey.live[row] != 0 ? 1 : 0;
  int64_t before = 0;
  int64_t total = 0;
  BlockScan(storage).ExclusiveSum(own, before, total);
  for (int64_t row = begin; row < end; ++row)
    survey.order[survey.live[row] != 0 ? before++ : total + row - before] = static_cast<int>(row);
  if (threadIdx.x != 0) return;
  int choice = 0;
  while (choice < survey.size_count && survey.sizes[choice] < total) ++choice;
  *survey.choice = choice;
}

struct alignas(16) MovedUnit {
  uint64_t halves[2];
};

__device__ MovedUnit* UnitsOfRow(const RowMove::Side& side, int64_t place) {
  const int64_t row = side.rows != nullptr ? side.rows[place] : place;
  return reinterpret_cast<MovedUnit*>(side.data + row * side.stride);
}

__global__ void __launch_bounds__(kItemThreads) MoveRows(const RowMove move) {
  const int64_t units = move.row_bytes / static_cast<int64_t>(sizeof(MovedUnit));
  ForEachItem(move.count * units, [&](int64_t item) {
    const int64_t place = item / units;
    const int64_t unit = item % units;
    UnitsOfRow(move.target, place)[unit] =
        move.source.data != nullptr ? UnitsOfRow(move.source, place)[unit] : MovedUnit{};
  });
}

}  // namespace

cudaError_t LaunchLiveSurvey(const LiveSurvey& survey, cudaStream_t stream) {
  return LaunchKernel(SurveyLiveRows, 1, kSurveyThreads, stream, survey);
}

cudaError_t LaunchRowMove(const RowMove& move, cudaStream_t stream) {
  const int64_t units = move.row_bytes / static_cast<int64_t>(sizeof(MovedUnit));
  return LaunchForItems(MoveRows, move.count * units, stream, move);
}

}  // namespace pipeshard::cuda
