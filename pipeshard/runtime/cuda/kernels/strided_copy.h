// The small kernels that bring operands into the form that cuBLASLt takes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace pipeshard::cuda {

inline constexpr int kMostCopyAxes = 13;
inline constexpr int kCopyRun = 8;

enum class CopiedType { kFloat32, kBFloat16, kE4M3, kE5M2 };

// What one thread moves.
enum class CopyUnit {
  kElement,
  kRun,              // kCopyRun adjacent elements, aligned to their size or to 16 bytes.
  kTransposedBytes,  // kCopyRun such runs of bytes, whose rows become columns.
};

struct CopyAxis {
  int64_t size = 1;           // In units.
  int64_t source_stride = 0;  // In elements.
  int64_t target_stride = 0;
};

struct StridedCopy {
  const void* source = nullptr;
  void* target = nullptr;
  CopiedType source_type = CopiedType::kFloat32;
  CopiedType target_type = CopiedType::kFloat32;
  CopyUnit unit = CopyUnit::kElement;
  bool adds = false;  // To what the target holds.
  int64_t units = 1;
  int rank = 0;
  CopyAxis axes[kMostCopyAxes] = {};  // Neighbouring threads differ along the first.
  // Between the runs of a unit of kTransposedBytes.
  int64_t source_row_stride = 0;
  int64_t target_row_stride = 0;
};

cudaError_t LaunchStridedCopy(const StridedCopy& copy, cudaStream_t stream);

// cuBLASLt takes both of its factors from the host, or both from the device.
struct GemmScalars {
  alignas(16) float alpha;
  alignas(16) float beta;
};

struct ScalarsCopy {
  const float* alpha = nullptr;
  float beta = 0;
  GemmScalars* target = nullptr;
};

cudaError_t LaunchScalarsCopy(const ScalarsCopy& copy, cudaStream_t stream);

}  // namespace pipeshard::cuda
