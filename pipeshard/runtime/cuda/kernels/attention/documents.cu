#include "pipeshard/runtime/cuda/kernels/attention/documents.h"
#include "pipeshard/runtime/cuda/kernels/launch.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kThreads = 512;

// The rows of all examples are counted through.
struct Rows {
  __device__ int StartOf(int row) const {
    return mask.starts[mask.examples > 1 ? row : row % mask.queries];
  }
  __device__ bool Begins(int row) const { return StartOf(row) == row % mask.queries; }
  __device__ bool Continues(int row) const {
    return row % mask.queries > 0 && StartOf(row) >= 0 && StartOf(row) == StartOf(row - 1);
  }

  const ScoreMask& mask;
};

__device__ void SetOffsets(const DocumentSurvey& survey, int document, int row) {
  for (const DocumentOffsets& offsets : survey.offsets)
    offsets.list[document] = row * offsets.of_a_position;
}

// One block, whose threads each take a run of rows.
__global__ void __launch_bounds__(kThreads) SurveyDocuments(const DocumentSurvey survey) {
  __shared__ int counts[kThreads];
  if (*survey.kind != kAnyMask) return;
  const Rows rows = {survey.mask};
  const int own = static_cast<int>(threadIdx.x);
  const int total = survey.examples * survey.mask.queries;
  const int run = (total + kThreads - 1) / kThreads;
  const int end = min((own + 1) * run, total);
  int count = 0;
  bool is_packed = true;
  for (int row = own * run; row < end; ++row) {
    count += rows.Begins(row) ? 1 : 0;
    is_packed = is_packed && (rows.Begins(row) || rows.Continues(row));
  }
  counts[own] = is_packed ? count : survey.most + 1;
  __syncthreads();
  int begun = 0;  // Before its rows.
  int64_t documents = 0;
  for (int thread = 0; thread < kThreads; ++thread) {
    if (thread == own) begun = static_cast<int>(documents);
    documents += counts[thread];
  }
  if (documents > survey.most) return;

  for (int row = own * run; row < end; ++row) {
    if (rows.Begins(row)) SetOffsets(survey, begun++, row);
    if (row + 1 == total || rows.Begins(row + 1))
      survey.lengths[begun - 1] = row % survey.mask.queries + 1 - rows.StartOf(row);
  }
  for (int empty = static_cast<int>(documents) + own; empty <= survey.most; empty += kThreads) {
    SetOffsets(survey, empty, total);
    if (empty < survey.most) survey.lengths[empty] = 0;
  }
  if (own == 0) *survey.kind = survey.packed_kind;
}

}  // namespace

cudaError_t LaunchDocumentSurvey(const DocumentSurvey& survey, cudaStream_t stream) {
  return LaunchKernel(SurveyDocuments, 1, kThreads, stream, survey);
}

}  // namespace pipeshard::cuda
