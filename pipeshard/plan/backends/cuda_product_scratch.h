// Where a GPU's matrix products and attention keep things in their scratch. Each part starts at a
// multiple of kCudaScratchAlignment.
#pragma once

#include <array>
#include <cstdint>

#include "pipeshard/base/shape.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Tensor cores need rows that are a multiple of this many elements apart.
inline constexpr int64_t kCudaRowMultiple = 8;
// The most matrices that one call of cuBLASLt takes: a grid's limit in its last dimension.
inline constexpr int64_t kCudaMostBatches = 65535;
// Attention holds the scores of this many queries of a head at a time.
inline constexpr int64_t kCudaAttentionQueries = 256;
// It takes as many key heads at a time as give this many scores, or else one.
inline constexpr int64_t kCudaAttentionScores = int64_t{1} << 25;

// The type in which any GPU can multiply the operands, and which holds both exactly.
proto::ElementType CudaOperandType(const proto::Kernel& product);

// cuBLASLt's workspace comes first. The rest are offsets in bytes.
struct CudaProductScratch {
  int64_t workspace_bytes = 0;
  int64_t scalars = 0;                   // If there is a factor.
  std::array<int64_t, 2> operands = {};  // Of each that is not of CudaOperandType.
  int64_t result = 0;                    // In float32, if it is narrower than the operands.
  int64_t bytes = 0;
};

CudaProductScratch LayOutCudaProduct(const proto::Kernel& product);

// Attention works on dense, padded copies. A group is one key head of one example, and its members
// are the query heads that it serves.
struct CudaAttentionScratch {
  // Of the products' operands: bfloat16 if all inputs but the bias are.
  proto::ElementType type = proto::FLOAT32;
  int64_t groups = 0;
  int64_t members = 0;
  int64_t queries = 0;
  // These three are padded.
  int64_t keys = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t block_groups = 0;

  // cuBLASLt's workspace comes first. The rest are offsets in bytes.
  int64_t workspace_bytes = 0;
  // Of `type`, in this order: q and dy are [group,query,member,width], k and v [group,key,width].
  int64_t q = 0;
  int64_t k = 0;
  int64_t v = 0;
  int64_t dy = 0;
  // Likewise, in float32.
  int64_t result = 0;  // y or dq.
  int64_t dk = 0;
  int64_t dv = 0;
  // One block's [group,query,member,key], in float32.
  int64_t scores = 0;
  int64_t dweights = 0;
  // Likewise, of `type`. In float32, and without a soft cap, they take the place of the two above.
  int64_t weights = 0;
  int64_t dscores = 0;
  int64_t bytes = 0;
};

// For attention or its gradient, without a mask's program.
CudaAttentionScratch LayOutCudaAttention(const proto::Kernel& kernel);

// A mask's program becomes a bias for one chunk of queries at a time, of about this many elements.
inline constexpr int64_t kCudaMaskElements = int64_t{1} << 26;

struct CudaMaskScratch {
  Shape bias_shape;  // Of a whole chunk, with 1 where the mask does not vary.
  int64_t chunk_queries = 0;
  bool has_chunks = false;

  // Offsets in bytes. All but the first and the last are only for several chunks.
  int64_t bias = 0;
  int64_t of_queries = 0;             // A chunk's statistics, or the gradient of its sinks.
  std::array<int64_t, 2> terms = {};  // Its dk and dv, in their own types,
  std::array<int64_t, 2> sums = {};   // and those of all chunks, in float32.
  int64_t rest = 0;                   // For the attention of a chunk.
  int64_t bytes = 0;
};

CudaMaskScratch LayOutCudaMask(const AttentionViews& views);

}  // namespace pipeshard
