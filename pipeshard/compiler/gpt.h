#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// At most 1024 layers, a width of 2^17, 4096 heads, a length of 2^20 and 2^22 tokens. The heads
// must divide the width.
struct GptConfig {
  int64_t layers = 4;
  int64_t hidden = 128;
  int64_t heads = 4;
  int64_t seq = 64;
  int64_t vocab = 256;
};

// Reads "layers=48,hidden=8192". A key that is left out keeps its default.
absl::StatusOr<GptConfig> ParseGptConfig(absl::string_view text);

// GPT-2's architecture with a tied embedding: int64 input_ids[batch,seq] ->
// logits[batch,seq,vocab]. A job also takes other numbers of rows, and shorter ones.
absl::StatusOr<Graph> BuildGpt(const GptConfig& config, int64_t batch);

}  // namespace pipeshard
