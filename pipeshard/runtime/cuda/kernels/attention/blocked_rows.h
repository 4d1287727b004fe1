// The kernels of attention that work on one block's rows of scores, between its matrix products.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "pipeshard/plan/kernels/query_positions.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

// Its scores are dense [group,query,member,key]. Counted over all examples, a row's head is
// group * members + member.
struct ScoreBlock {
  int64_t first_group = 0;
  int64_t groups = 0;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t members = 0;
  int64_t keys = 0;         // A multiple of kWide.
  int64_t real_keys = 0;    // Any after these are padding.
  int64_t heads = 0;        // Of one example.
  int64_t all_queries = 0;  // Of one head.
  bool causal = false;
  QueryPositions positions = {};
};

// For [example,head,query,key].
struct BiasAxes {
  int64_t example = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;
};

// A tensor [example,head,query]; without data, there is none.
struct OfQueries {
  void* data = nullptr;
  BiasAxes strides = {};
  bool is_bfloat16 = false;
};

// Turns scores into weights. With `dweights`, it also gives the scores' gradient. A float32 output
// may be the input that it stems from.
struct AttentionRows {
  ScoreBlock block;
  float* scores = nullptr;
  Floats bias = {};  // Optional.
  BiasAxes bias_strides = {};
  Floats weights = {};
  float* statistics = nullptr;  // Optional: those of kernel.proto, for all blocks.
  float* dweights = nullptr;
  Floats dscores = {};
  bool keeps_exact_dscores = false;  // In float32, in place of `dweights`: those of the bias.
  // As in kernel.proto.
  float soft_cap = 0;
  OfQueries sinks = {};
  OfQueries dropout_key = {};
  OfQueries dropout_rate = {};
  OfQueries dropout_firsts = {};
  float* dsinks = nullptr;
};

cudaError_t LaunchAttentionRows(const AttentionRows& rows, cudaStream_t stream);

// Adds a block's share to the bias's gradient, in a fixed order.
struct BiasGradient {
  ScoreBlock block;
  const float* dscores = nullptr;
  float* dbias = nullptr;
  BiasAxes shape = {};  // Dense. It has every key, and a size of 1 elsewhere takes the sum.
};

cudaError_t LaunchBiasGradient(const BiasGradient& gradient, cudaStream_t stream);

}  // namespace pipeshard::cuda
