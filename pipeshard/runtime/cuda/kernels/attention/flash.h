// Attention on tensor cores, whose scores never leave the registers (Dao, FlashAttention-2, 2023).
// It takes any bias, skips what that hides, and gives the same bits in every run.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "pipeshard/runtime/cuda/kernels/attention/blocked_rows.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

inline constexpr int kFlashMostWidth = 128;
// A head's scores are cut into square cells of this many queries and keys.
inline constexpr int kCellSide = 64;

enum class Cell : uint8_t {
  kHidden,  // Every weight is 0.
  kPlain,   // Every key is seen, and neither a bias nor an offset is added.
  kMixed,
};

// bfloat16 [example,head,position,width], with dense rows that are aligned to 16 bytes.
struct HeadRows {
  uint16_t* data = nullptr;
  int64_t example_stride = 0;
  int64_t head_stride = 0;
  int64_t position_stride = 0;
  int width = 0;
};

// Which keys each query sees, and with which bias.
struct ScoreMask {
  // How many keys causality shows a query.
  __device__ __forceinline__ int ShownTo(int query) const {
    const int64_t end = causal ? positions.Of(query) + 1 : keys;
    return end < keys ? static_cast<int>(end) : keys;
  }

  int queries = 0;
  int keys = 0;
  bool causal = false;
  QueryPositions positions = {};
  Floats bias = {};  // Optional, as is all that follows.
  BiasAxes strides = {};
  // The sizes of the next two: 1 where the bias repeats.
  int examples = 0;
  int heads = 0;
  float* offsets = nullptr;  // [example,head,query]: its largest bias, or 0 if it sees no key.
  Cell* cells = nullptr;     // [example,head,cell of queries,cell of keys]
  // Laid out as the offsets: n if the bias only hides a query's keys from the n-th on, or else 0.
  int* prefixes = nullptr;
  // Likewise, if they are wanted: n if it only hides all but the keys from the n-th to the query's
  // own, or else -1.
  int* starts = nullptr;
};

// What a mask amounts to for a whole batch. With padding, each example hides its keys from some
// length on, which is not 0.
enum MaskKind : int { kAnyMask, kCausalAndPadding, kPadding };

struct PaddingSurvey {
  ScoreMask mask;  // Its heads are alike.
  int examples = 0;
  int* kind = nullptr;  // A MaskKind.
  // For each example. Those of the queries are whole.
  int* query_lengths = nullptr;
  int* key_lengths = nullptr;
};

// What the gradient of the keys needs of each query.
struct QuerySummary {
  float statistic;  // To the base 2. Infinite if it has no weights.
  float mean_dweight;
};

struct FlashAttention {
  int examples = 0;
  int heads = 0;
  int key_heads = 0;
  float scale = 0;
  ScoreMask mask;
  HeadRows q;
  HeadRows k;
  HeadRows v;
  HeadRows y;
  float* statistics = nullptr;  // Optional in the forward pass.
  // For the gradient.
  HeadRows dy;
  HeadRows dq;
  HeadRows dk;
  HeadRows dv;
  QuerySummary* summaries = nullptr;  // Scratch: [example,head,query], padded to whole cells.
};

__host__ __device__ inline int CellsAlong(int positions) {
  return (positions + kCellSide - 1) / kCellSide;
}

// Fills the offsets, the cells and the prefixes. With a bias, it comes before the other three.
cudaError_t LaunchMaskSurvey(const ScoreMask& mask, cudaStream_t stream);
cudaError_t LaunchPaddingSurvey(const PaddingSurvey& survey, cudaStream_t stream);
cudaError_t LaunchFlashAttention(const FlashAttention& attention, cudaStream_t stream);
cudaError_t LaunchFlashGradient(const FlashAttention& attention, cudaStream_t stream);
// Zeroes dk and dv from each example's length on. cuDNN does not promise to write there.
cudaError_t LaunchKeyClearing(const FlashAttention& attention, const int* key_lengths,
                              cudaStream_t stream);

}  // namespace pipeshard::cuda
