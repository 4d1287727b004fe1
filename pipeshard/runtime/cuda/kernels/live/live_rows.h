#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace pipeshard::cuda {

struct LiveSurvey {
  static constexpr int kMostSizes = 7;

  const uint8_t* live;
  int count;
  int sizes[kMostSizes];  // Rising. NOLINT(modernize-avoid-c-arrays)
  int size_count;
  int* order;   // Gets all indices: the live ones, and then the others, both rising.
  int* choice;  // Gets the number of the first size that holds the live ones, or else `size_count`.
};

cudaError_t LaunchLiveSurvey(const LiveSurvey& survey, cudaStream_t stream);

// Addresses and sizes are multiples of 16 bytes.
struct RowMove {
  struct Side {
    std::byte* data;  // A source without any gives zeros.
    int64_t stride;
    const int* rows;  // Without them, the first ones.
  };

  Side source;
  Side target;
  int64_t count;
  int64_t row_bytes;
};

cudaError_t LaunchRowMove(const RowMove& move, cudaStream_t stream);

}  // namespace pipeshard::cuda
