#include <cuda_fp8.h>

#include "pipeshard/runtime/cuda/kernels/elements.cuh"
#include "pipeshard/runtime/cuda/kernels/strided_copy.h"

namespace pipeshard::cuda {
namespace {

static_assert(kCopyRun == kWide && kCopyRun == sizeof(uint64_t));

constexpr int kCopyThreads = 256;
constexpr int64_t kMostCopyBlocks = int64_t{1} << 20;

// In elements.
struct UnitOffsets {
  int64_t source = 0;
  int64_t target = 0;
};

template <typename Index>
__device__ __forceinline__ UnitOffsets OffsetsOf(const StridedCopy& copy, Index unit) {
  UnitOffsets offsets;
  for (int i = 0; i < copy.rank; ++i) {
    const auto size = static_cast<Index>(copy.axes[i].size);
    offsets.source += static_cast<int64_t>(unit % size) * copy.axes[i].source_stride;
    offsets.target += static_cast<int64_t>(unit % size) * copy.axes[i].target_stride;
    unit /= size;
  }
  return offsets;
}

__device__ bool IsByte(CopiedType type) {
  return type == CopiedType::kE4M3 || type == CopiedType::kE5M2;
}

__device__ Floats AsFloats(const void* data, CopiedType type) {
  return {const_cast<void*>(data), type == CopiedType::kBFloat16};
}

__device__ float Widened(uint8_t code, CopiedType type) {
  return __half2float(type == CopiedType::kE4M3 ? __nv_cvt_fp8_to_halfraw(code, __NV_E4M3)
                                                : __nv_cvt_fp8_to_halfraw(code, __NV_E5M2));
}

template <int kCount>
__device__ __forceinline__ void Deliver(const StridedCopy& copy, int64_t offset,
                                        Pack<kCount> pack) {
  const Floats target = AsFloats(copy.target, copy.target_type);
  if (copy.adds) pack += Load(target, PackAt<kCount>{offset});
  Store(target, PackAt<kCount>{offset}, pack);
}

__device__ __forceinline__ void CopyElement(const StridedCopy& copy, UnitOffsets at) {
  const auto* const bytes = static_cast<const uint8_t*>(copy.source);
  if (IsByte(copy.target_type)) {
    static_cast<uint8_t*>(copy.target)[at.target] = bytes[at.source];
    return;
  }
  const float value = IsByte(copy.source_type)
                          ? Widened(bytes[at.source], copy.source_type)
                          : Load(AsFloats(copy.source, copy.source_type), at.source);
  Deliver<1>(copy, at.target, {{value}});
}

__device__ uint64_t LoadBytes(const void* data, int64_t offset) {
  return *reinterpret_cast<const uint64_t*>(static_cast<const uint8_t*>(data) + offset);
}

__device__ uint8_t ByteOf(uint64_t run, int i) { return static_cast<uint8_t>(run >> (8 * i)); }

__device__ __forceinline__ void CopyRun(const StridedCopy& copy, UnitOffsets at) {
  Pack<kWide> pack;
  if (IsByte(copy.source_type)) {
    const uint64_t run = LoadBytes(copy.source, at.source);
#pragma unroll
    for (int i = 0; i < kWide; ++i) pack[i] = Widened(ByteOf(run, i), copy.source_type);
  } else {
    pack = Load(AsFloats(copy.source, copy.source_type), PackAt<kWide>{at.source});
  }
  Deliver(copy, at.target, pack);
}

__device__ __forceinline__ void TransposeBytes(const StridedCopy& copy, UnitOffsets at) {
  uint64_t rows[kCopyRun];
#pragma unroll
  for (int i = 0; i < kCopyRun; ++i) {
    rows[i] = LoadBytes(copy.source, at.source + i * copy.source_row_stride);
  }
  uint8_t* const target = static_cast<uint8_t*>(copy.target) + at.target;
#pragma unroll
  for (int j = 0; j < kCopyRun; ++j) {
    uint64_t column = 0;
#pragma unroll
    for (int i = 0; i < kCopyRun; ++i) column |= uint64_t{ByteOf(rows[i], j)} << (8 * i);
    *reinterpret_cast<uint64_t*>(target + j * copy.target_row_stride) = column;
  }
}

template <CopyUnit kUnit>
__global__ void __launch_bounds__(kCopyThreads) CopyUnits(const StridedCopy copy) {
  for (int64_t unit = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x; unit < copy.units;
       unit += int64_t{gridDim.x} * kCopyThreads) {
    // A GPU divides far faster in 32 bits.
    const UnitOffsets at = copy.units <= UINT32_MAX ? OffsetsOf(copy, static_cast<uint32_t>(unit))
                                                    : OffsetsOf(copy, unit);
    if constexpr (kUnit == CopyUnit::kElement) CopyElement(copy, at);
    if constexpr (kUnit == CopyUnit::kRun) CopyRun(copy, at);
    if constexpr (kUnit == CopyUnit::kTransposedBytes) TransposeBytes(copy, at);
  }
}

__global__ void CopyScalars(const ScalarsCopy copy) {
  copy.target->alpha = *copy.alpha;
  copy.target->beta = copy.beta;
}

}  // namespace

cudaError_t LaunchStridedCopy(const StridedCopy& copy, cudaStream_t stream) {
  const int64_t blocks = (copy.units + kCopyThreads - 1) / kCopyThreads;
  const dim3 grid(static_cast<unsigned>(blocks < kMostCopyBlocks ? blocks : kMostCopyBlocks));
  void (*kernel)(StridedCopy) = CopyUnits<CopyUnit::kElement>;
  if (copy.unit == CopyUnit::kRun) kernel = CopyUnits<CopyUnit::kRun>;
  if (copy.unit == CopyUnit::kTransposedBytes) kernel = CopyUnits<CopyUnit::kTransposedBytes>;
  return LaunchKernel(kernel, grid, dim3(kCopyThreads), stream, copy);
}

cudaError_t LaunchScalarsCopy(const ScalarsCopy& copy, cudaStream_t stream) {
  return LaunchKernel(CopyScalars, dim3(1), dim3(1), stream, copy);
}

}  // namespace pipeshard::cuda
