// Hugging Face's folders, whose config.json names the type that from_pretrained rounds weights to.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "pipeshard/launcher/saved_type.h"

namespace pipeshard {

// For weights that are about to be saved as model.safetensors. The folder gets the configuration
// and the tokenizer that lie beside the model, unless it has its own, and its configuration then
// does not round the weights. `model_path` may be empty. For any other name it does nothing.
absl::Status PrepareModelFolder(const std::string& weights_path, const std::string& model_path,
                                SavedType type);

}  // namespace pipeshard
