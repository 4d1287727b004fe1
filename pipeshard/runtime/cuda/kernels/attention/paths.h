// The ways to compute attention and its gradient on a GPU, the fastest first.
#pragma once

#include <optional>

#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/plan/kernels/query_positions.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {

// Where the scratch has an int for each example.
struct CudnnLengths {
  int64_t queries = 0;
  int64_t keys = 0;
};

// Documents that take the place of the examples. The scratch has their offsets, as documents.h
// says.
struct CudnnDocuments {
  int64_t count = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t statistics = 0;
};

struct CudnnMask {
  bool causal = false;
  std::optional<CudnnLengths> lengths = {};
  // These need lengths, and tensors with PackedStrides.
  std::optional<CudnnDocuments> documents = {};
};

// Of [example,head,position,width] where each position has all of its heads together.
inline Shape PackedStrides(const Shape& shape) {
  return {shape[2] * shape[1] * shape[3], shape[3], shape[1] * shape[3], 1};
}

// These two and FlashKernel need bfloat16 tensors whose rows are dense and aligned to 16 bytes, no
// empty one, and for a gradient the statistics and no dbias. They give kUnimplemented for what else
// they refuse. The sums of cuDNN's gradient depend on timing.

// `mask` stands for the kernel's own. It leaves the first `taken_bytes` of the scratch alone.
absl::StatusOr<LaunchStep> CudnnAttentionStep(const proto::Kernel& kernel, const CudnnMask& mask,
                                              int64_t taken_bytes, KernelContext& context);
// Whether cuDNN is asked for the batches whose rows hold several documents.
bool SuitsPacking(const AttentionViews& views, int architecture);
// For those, as causal attention in each document. It copies the tensors that have other strides.
absl::StatusOr<LaunchStep> PackedAttentionStep(const proto::Kernel& kernel, const CudnnMask& mask,
                                               int64_t taken_bytes, KernelContext& context);
// For a bias that all heads share. It can only be launched into a graph.
Prepared PreparePaddedAttention(const proto::Kernel& kernel, KernelContext& context);

// It takes any, but its scores pass through memory.
Prepared PrepareBlockedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                 KernelContext& context);

// The fastest of those that takes the kernel, which has no mask's program.
Prepared PrepareBiasedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                KernelContext& context);

// Turns a mask's program into a bias for the former, for one chunk of queries at a time.
Prepared PrepareMaskedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                KernelContext& context);

}  // namespace pipeshard::cuda
