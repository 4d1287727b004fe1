// What the fuzz targets and their seeds share.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"

namespace pipeshard::fuzz {

// How many inputs have been run on a device.
inline int64_t executed_inputs = 0;

inline bool Parse(absl::string_view bytes, google::protobuf::Message& message) {
  return message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

// In a folder of this process, which only a normal exit removes.
std::string ScratchPath(absl::string_view name);
void WriteFile(const std::string& path, absl::string_view contents);
std::string ReadFile(const std::string& path);

}  // namespace pipeshard::fuzz
