// A file of data. Opening one reads little of it, but for a text, whose line ends must be counted.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/launcher/data/bytes.h"
#include "pipeshard/launcher/data/npy.h"

namespace pipeshard {

struct DataFile {
  static constexpr int64_t kMaxBytes = int64_t{16} << 40;

  enum class Format {
    kSafetensors,
    kText,  // ".txt". Its tokens are its bytes.
    kNpy,
    kBare,  // ".bin": tokens of 16 bits, with no header.
  };

  static absl::StatusOr<DataFile> Open(const std::string& path);

  // As OnnxOptions::data_shapes takes them.
  std::map<std::string, Shape> Shapes() const;

  DataBytes bytes;
  Format format = Format::kSafetensors;
  StoredTensors tensors = {};  // Of safetensors.
  StoredArray array = {};      // Of the others.
};

absl::StatusOr<std::vector<DataFile>> OpenDataFiles(const std::vector<std::string>& paths);

}  // namespace pipeshard
