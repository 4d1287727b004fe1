#pragma once

namespace pipeshard {

// The type in which trained weights are saved. All others keep the model's.
enum class SavedType {
  kFloat32,  // Or the model's, if that is wider. 16 bits would round small updates away.
  kModel,
};

}  // namespace pipeshard
