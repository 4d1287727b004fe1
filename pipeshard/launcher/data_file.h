// A file of data. Opening one reads little of it, whatever its size.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/launcher/data_bytes.h"
#include "pipeshard/launcher/data_npy.h"

namespace pipeshard {

// Text if its name ends in ".txt", tokens if in ".npy", and otherwise safetensors.
struct DataFile {
  static constexpr int64_t kMaxBytes = int64_t{16} << 40;
  // Up to this size a text's line ends become "\n". That takes a pass over it and a copy.
  static constexpr int64_t kMaxRewrittenTextBytes = int64_t{64} << 20;

  static absl::StatusOr<DataFile> Open(const std::string& path);

  DataBytes bytes;
  StoredTensors tensors = {};               // Of safetensors.
  std::optional<StoredTokens> tokens = {};  // Of the others. A text's tokens are its bytes.
  bool is_text = false;
  std::string warning = {};
};

absl::StatusOr<std::vector<DataFile>> OpenDataFiles(const std::vector<std::string>& paths);

}  // namespace pipeshard
