// A second built-in model, for planning at scale and for tests.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// The limits are GptConfig's. Heads must have an even width, and kv_heads must divide them.
struct LlamaConfig {
  int64_t layers = 4;
  int64_t hidden = 128;
  int64_t heads = 4;
  int64_t kv_heads = 0;  // 0 for as many as `heads`.
  int64_t ffn = 0;       // 0 for 3.5 times `hidden`. At most 2^19.
  int64_t seq = 64;
  int64_t vocab = 256;
  // With 1, it also takes int64 attention_mask[batch,seq], which is 0 for padding.
  int64_t mask = 0;
  // With experts it is MixtralForCausalLM, in which each token takes `top_k` of them.
  int64_t experts = 0;  // At most 4096.
  int64_t top_k = 2;
};

// Reads "layers=32,hidden=4096". A key that is left out keeps its default.
absl::StatusOr<LlamaConfig> ParseLlamaConfig(absl::string_view text);

// transformers' LlamaForCausalLM, with its names, its default epsilon and rotary base, and an
// untied head: int64 input_ids[batch,seq] -> logits[batch,seq,vocab]. A job also takes other
// shapes.
absl::StatusOr<Graph> BuildLlama(const LlamaConfig& config, int64_t batch);

}  // namespace pipeshard
