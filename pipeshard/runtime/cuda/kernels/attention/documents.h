// Finds the documents of packed rows, in which each query sees the keys from its document's first
// to its own.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "pipeshard/runtime/cuda/kernels/attention/flash.h"

namespace pipeshard::cuda {

// cuDNN's launch grows with the most documents that it may get. Our kernels take shorter ones.
inline constexpr int kLeastMeanDocument = 256;

struct DocumentOffsets {
  int64_t* list = nullptr;  // The element at which each document begins, and then the end.
  int64_t of_a_position = 0;
};

struct DocumentSurvey {
  ScoreMask mask;  // It has starts, and its heads are alike.
  int examples = 0;
  int most = 0;  // The lists always have so many documents, of which the last may be empty.
  // If it is kAnyMask, and the rows are packed, it becomes `packed_kind`, and the lists are filled.
  int* kind = nullptr;
  int packed_kind = 0;
  int* lengths = nullptr;
  DocumentOffsets offsets[3];  // Of the queries, the keys and the statistics.
};

// It comes after the surveys of the mask and of its padding.
cudaError_t LaunchDocumentSurvey(const DocumentSurvey& survey, cudaStream_t stream);

}  // namespace pipeshard::cuda
