#pragma once

namespace pipeshard {

// The type in which trained weights are saved. So are all floats of a job that began from given
// weights, which an earlier job may have trained. All others keep the model's.
enum class SavedType {
  kFloat32,  // Or the model's, if that is wider. 16 bits would round small updates away.
  kModel,
};

}  // namespace pipeshard
