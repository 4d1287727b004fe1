// Readies a model's attention for a step.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

struct AttentionSettings {
  bool keeps_statistics = false;  // Both as in Attending.
  bool deterministic = false;
};

// A mask that pointwise ops make of vectors along the queries and the keys becomes a program of its
// attention, and is never stored. What causality already hides is left out of it.
Module PrepareAttention(Module model, const AttentionSettings& settings);

// The first softmax over the product of two activations, which is attention that stayed in pieces.
const Node* FindAttentionInPieces(const Module& module);

}  // namespace pipeshard
